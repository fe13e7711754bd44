"""Settings in a TOML file, and how one layer of settings outranks another."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from binac_fast.config.fields import expanded
from binac_fast.errors import UserError, first_line

ALTERNATIVES = (("steps", "epochs"), ("warmup_steps", "warmup_ratio"))  # two ways to say one thing

# In double quotes, "\boxed" is a backspace and "oxed". A tab or a line break is suspect only where LaTeX follows.
_LOST_BACKSLASH = re.compile(
    r"[\x08\f\x1b][a-z]*|\r[a-z]+|\t(?:ext[a-z]*|frac|ilde|ag)(?=\{)|\t(?:imes|heta|riangle|anh?|au|op?)(?![a-z])"
    r"|\n(?:eq|eg|abla|otin|mid|[lg]eq|ewline)(?![a-z])"
)
_ESCAPES = {"\b": "b", "\f": "f", "\x1b": "e", "\r": "r", "\t": "t", "\n": "n"}
_QUOTING = "write a backslash twice, or put the text in 'single quotes'"


def read_settings(path: str | os.PathLike[str], extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Read a TOML file whose keys are the flags' names. They outrank those of the files that its `extends` names."""
    file, settings = Path(expanded(path)), _read_file(path)
    bases = settings.pop("extends", [])
    bases = bases if isinstance(bases, list) else [bases]
    if not all(isinstance(base, str) for base in bases):
        raise UserError(f"the config file {path}: extends takes the name of one file, or a list of names")
    if file.resolve() in extended_by:
        raise UserError(f"the config file {path} extends itself")
    layers = [read_settings(file.parent / expanded(base), (*extended_by, file.resolve())) for base in bases]
    return reduce(overlaid, [*layers, settings])


def overlaid(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two layers of settings. If `upper` has one of two `ALTERNATIVES`, both of `lower`'s are dropped."""
    said = {name for pair in ALTERNATIVES for name in pair if upper.get(name)} | (upper.keys() & {"steps"})
    replaced = {name for pair in ALTERNATIVES if said.intersection(pair) for name in pair}
    return {name: value for name, value in lower.items() if name not in replaced} | dict(upper)


def _read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        table = tomllib.loads(Path(expanded(path)).read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"the config file {path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        advice = f"; {_QUOTING}" if re.search(r"Unescaped|hex value", str(error)) else ""
        raise UserError(f"cannot read the config file {path}: {first_line(error)}{advice}") from None
    for name, value in table.items():
        if found := next(filter(None, map(_LOST_BACKSLASH.search, _texts(value))), None):
            typed = f"\\{_ESCAPES[found[0][0]]}{found[0][1:]}"
            raise UserError(
                f"the config file {path}: in {name}, TOML reads the backslash of {typed} as an escape; {_QUOTING}"
            )
    settings = {name.replace("-", "_"): value for name, value in table.items()}
    if len(settings) < len(table):
        raise UserError(f"the config file {path} gives a setting twice, with - and with _")
    return settings


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)

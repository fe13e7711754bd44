"""A Hub data set, OWNER/NAME[:CONFIG][:SPLIT], to rows."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from binac_fast.data.arrow_rows import dataset_rows
from binac_fast.data.local_rows import TEXT_READERS, file_rows, kind_of
from binac_fast.data.table import Row, check_source
from binac_fast.errors import UserError, require_extra

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:]*))?(?::([\w.+-]+))?")
_USUAL_SPLITS = {"train", "test", "validation", "dev"}


def hub_rows(source: str, default_split: str) -> Iterator[Row]:
    require_extra("datasets", f"{source} is no local file, and reading it from the Hub")
    import datasets

    repository, config, split = _parse(source)
    record = _record(source, default_split)
    try:
        try:
            builder = datasets.load_dataset_builder(repository, config)
        except Exception:
            if not _downloaded(record):
                raise
            builder = None
        if not (builder and builder.config.data_files) and (files := _downloaded(record)):  # offline
            yield from chain.from_iterable(file_rows(paths, name, name) for name, paths in files.items())
            return
        names = {f"{repository}:{builder.config.name}:{s}": s for s in _splits(builder, source, split, default_split)}
        files = {name: _text_files(builder, part, name) for name, part in names.items()}
        if all(files.values()):
            with suppress(OSError):  # the cache may be read-only
                record.parent.mkdir(parents=True, exist_ok=True)
                record.write_text(json.dumps(files, default=str))
        for name, part in names.items():
            if files[name]:
                yield from file_rows(files[name], name, name)
            else:
                builder.download_and_prepare()
                yield from dataset_rows(builder.as_dataset(part), name)
    except UserError:
        raise
    except Exception as error:  # datasets passes on the errors of its HTTP client, of Arrow and of its own
        raise UserError(_explain(repository, error)) from error


def _parse(source: str) -> tuple[str, str | None, str | None]:
    match = HUB_ID.fullmatch(source)
    assert match
    repository, config, split = match.groups()
    if config and not split and set(config.split("+")) <= _USUAL_SPLITS:
        return repository, None, config
    return repository, config or None, split


def _splits(builder: Any, source: str, asked: str | None, default: str) -> list[str]:
    available = [str(split) for split in builder.config.data_files or builder.info.splits]
    wanted = asked.split("+") if asked else available if len(available) == 1 else [default]
    if missing := [split for split in wanted if split not in available]:
        raise UserError(
            f"{source} has no split {missing[0]!r}; name one of {', '.join(available)} as OWNER/NAME:CONFIG:SPLIT"
        )
    return wanted


def _text_files(builder: Any, split: str, name: str) -> list[Path]:
    """The split's files, if we can read them ourselves: datasets would take 007 for 7, and 1.10 for 1.1."""
    import datasets

    if stated := (builder.info.splits or {}).get(split):  # by the set's card, so known before any download
        check_source(name, rows=stated.num_examples, size=stated.num_bytes)
    files = list((builder.config.data_files or {}).get(split) or ())
    if not files or getattr(builder.config, "field", None) or not all(kind_of(f) in TEXT_READERS for f in files):
        return []
    return [Path(path) for path in datasets.DownloadManager().download(files)]


def _record(source: str, default_split: str) -> Path:
    """Where a source's downloaded text files are listed. Offline, datasets finds only what it has converted."""
    import datasets

    key = hashlib.sha256(ascii((source, default_split, False)).encode()).hexdigest()[:32]  # as earlier caches have it
    return Path(datasets.config.HF_DATASETS_CACHE, "binac_fast", f"{key}.json")


def _downloaded(record: Path) -> dict[str, list[Path]]:
    try:
        files = {name: list(map(Path, paths)) for name, paths in json.loads(record.read_text()).items()}
    except (OSError, ValueError):
        return {}
    return files if all(path.is_file() for paths in files.values() for path in paths) else {}


def _explain(repository: str, error: Exception) -> str:
    reason = " ".join(str(error).split())
    if "gated" in reason.lower():
        return (
            f"{repository} is gated: accept its terms at https://huggingface.co/datasets/{repository}, "
            "then run `hf auth login`"
        )
    return f"cannot load {repository} from the Hub, and it is no local file (--data, --eval-data): {reason:.400}"

"""How a setting is declared: its type, its description and the marks that say how it is treated."""

import os
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from binac_fast.problem import Messages

Count = Annotated[int, Field(ge=1, lt=2**62)]
Size = Annotated[int, Field(ge=0, lt=2**62)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Length = Callable[[str | Messages], int]

# Not the whole package: runs/ joins the config classes of a user's method and task into a new one.
_BUILT_IN = ("binac_fast.config.", "binac_fast.methods.")


class Marks(BaseModel):
    """How binac-fast treats a setting. These are the keywords of `setting`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    # What the value names. A run from someone else may use a file, code or a server only if the user trusts the run.
    path: bool = False  # a file or a folder; it is stored absolute, so that the run opens from any directory
    code: bool = False  # FILE.py:NAME, package.module:NAME or a Python object; it is recognised by its content
    url: bool = False  # a server that is sent the prompts
    adapter: bool = False  # the path is an adapter that training starts from; a stored run does not read it again

    # How a run keeps it. "for resume" is ignored by the commands that use a run; "never" must be given at each start.
    stored: Literal["always", "for resume", "never"] = "always"
    # When it may differ from the stored value. Each choice also allows the occasions before it in this list.
    change: Literal["never", "in use", "with changed data", "on resume"] = "in use"
    of_task: bool = False  # whether the stored value is dropped when the run is used on another task

    # Whether exports, reports and trackers show it. A built-in setting is public unless it is a path or a URL.
    public: bool = False
    needed: bool = True  # whether an export that leaves it out asks for it, instead of taking the default

    # Where the help lists it. A built-in setting is for training and not common, unless it says otherwise.
    use: Literal["training", "evaluation", "answering"] = "answering"  # training answers and evaluates too
    common: bool = True  # whether --help shows it, and not only --help-all
    group: str | None = None  # its heading; without one, it is listed under its method


def setting(default: Any, description: str, **marks: Any) -> Any:
    """Declare a field of a `Config`, with any of the `Marks`. A field that is declared again keeps its marks."""
    marks = {name: value for name, value in marks.items() if value is not None}
    Marks(**marks)  # refuses a misspelt one
    return Field(default, description=description, json_schema_extra={"marks": marks})


def starting_adapter(description: str, **marks: Any) -> Any:
    """Declare a setting that names the folder of an adapter to start from."""
    return setting(None, description, path=True, adapter=True, change="never", needed=False, use="answering", **marks)


@lru_cache
def marks_of(kind: type[BaseModel]) -> Mapping[str, Marks]:
    """Return the marks of each setting of a config class, gathered from the class and its bases."""
    declared: dict[str, dict[str, Any]] = {name: {} for name in kind.model_fields}
    built_in = set()
    for base in reversed(kind.__mro__):
        for name, field in base.model_fields.items() if issubclass(base, BaseModel) else ():
            extra: Any = field.json_schema_extra
            declared[name] |= extra.get("marks", {}) if isinstance(extra, dict) else {}
            if base.__module__.startswith(_BUILT_IN):
                built_in.add(name)
    for name in built_in:
        private = declared[name].get("path") or declared[name].get("url")
        declared[name] = {"public": not private, "use": "training", "common": False} | declared[name]
    return {name: Marks(**marks) for name, marks in declared.items()}


def marked(kind: type[BaseModel], **wanted: Any) -> list[str]:
    """Return the names of the settings that have all these marks, as in `marked(Config, code=True)`."""
    return [name for name, marks in marks_of(kind).items() if wanted.items() <= vars(marks).items()]


def listed(value: Any) -> list[Any]:
    """Return the value as a list, for a setting that may hold one value or several."""
    return value if isinstance(value, list) else [value]


def expanded(path: str | os.PathLike[str]) -> str:
    """Replace a leading ~ with the home folder, as a shell does."""
    return os.path.expanduser(path)  # noqa: PTH111 (Path's raises for an unknown user, and rewrites the rest)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")

"""Which settings may leave a run's folder, in an export, a report or a tracker."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from binac_fast.config.base import Config
from binac_fast.config.code import is_own
from binac_fast.config.fields import listed, mark

WITHHELD = "(not shown)"  # stands in for a private setting's value
_PACKAGE = ("binac_fast.config.", "binac_fast.methods.")


def built_in_fields(kind: type[Config]) -> dict[str, FieldInfo]:
    """The settings that it has from binac-fast's classes, as those declare them."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith(_PACKAGE) and issubclass(base, Config)]
    return {name: field for base in ours for name, field in base.model_fields.items()}


def public_names(kind: type[Config]) -> set[str]:
    """The settings that are marked public, and those of binac-fast that are neither paths nor marked private."""
    ours = built_in_fields(kind).items()
    usual = {name for name, field in ours if not mark(field, "path") and mark(field, "public") is not False}
    marks = {name: mark(field, "public") for name, field in kind.model_fields.items()}
    return {name for name, public in marks.items() if (name in usual if public is None else public)}


def shown_settings(stored: Mapping[str, Any], public: Collection[str]) -> dict[str, Any]:
    """A run's stored settings as others may see them. A model's folder and a class's file keep only their names."""

    def shown(name: str, value: Any) -> Any:
        if value is None or value == []:
            return value
        if name not in public or (name == "reward" and any(map(is_own, listed(value)))):
            return WITHHELD
        located = name in ("model", "method", "task", "env", "accuracy_reward") and isinstance(value, str)
        return Path(value).name if located and (name != "model" or Path(value).is_absolute()) else value

    return {name: shown(name, value) for name, value in stored.items()}

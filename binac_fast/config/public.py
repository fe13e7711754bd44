"""Which settings may leave a run's folder, in an export, a report or a tracker."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from binac_fast.config.base import Config
from binac_fast.config.code import is_own
from binac_fast.config.fields import marked

WITHHELD = "(not shown)"  # stands in for a private setting's value


def public_names(kind: type[Config]) -> set[str]:
    return set(marked(kind, public=True))


def shown_settings(stored: Mapping[str, Any], public: Collection[str], code: Collection[str]) -> dict[str, Any]:
    """Return a run's stored settings as others may see them.

    `public` and `code` name the settings with those marks. Of a model's folder and of a file of code, only the last
    part of the path is shown. A list that holds code of the user's own, such as the rewards, is withheld whole.
    """

    def shown(name: str, value: Any) -> Any:
        if value is None or value == []:
            return value
        if name not in public or (name in code and isinstance(value, list) and any(map(is_own, value))):
            return WITHHELD
        if not isinstance(value, str):
            return value
        is_path = Path(value).is_absolute() if name == "model" else name in (*code, "accuracy_reward")
        return Path(value).name if is_path else value

    return {name: shown(name, value) for name, value in stored.items()}

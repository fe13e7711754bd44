"""The Python objects that a run was given as settings: functions, classes and data sets."""

from typing import Any


class Objects(dict[tuple[str, str], Any]):
    """Maps a setting's name and its text, such as ("reward", "<python>:correct"), to the object.

    The objects stay in the process that was given them. They are left out when the mapping is pickled or printed, and
    they make no difference when two configs are compared.
    """

    def __reduce__(self) -> tuple[type["Objects"], tuple[()]]:
        return Objects, ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Objects)

    def __repr__(self) -> str:
        return f"Objects({list(self)})"


NO_OBJECTS = Objects()

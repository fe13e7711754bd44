"""The training methods. Importing this package loads their settings, and neither their algorithms nor torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from binac_fast.config import NO_OBJECTS, Config, Objects
from binac_fast.config.code import is_own
from binac_fast.errors import UserError
from binac_fast.methods.binac.config import BinacConfig
from binac_fast.methods.fcp.config import FcpConfig
from binac_fast.methods.golf.config import GolfConfig
from binac_fast.methods.grpo.config import GrpoConfig
from binac_fast.methods.nlac.config import NlacConfig
from binac_fast.methods.sdpo.config import SdpoConfig

if TYPE_CHECKING:
    from binac_fast.methods.base import Method

METHODS: dict[str, tuple[type[Config], str]] = {  # the settings, and the class, which is imported when it is used
    "binac": (BinacConfig, "binac_fast.methods.binac.method:Binac"),
    "fcp": (FcpConfig, "binac_fast.methods.fcp.method:Fcp"),
    "golf": (GolfConfig, "binac_fast.methods.golf.method:Golf"),
    "grpo": (GrpoConfig, "binac_fast.methods.grpo.method:Grpo"),
    "nlac": (NlacConfig, "binac_fast.methods.nlac.method:Nlac"),
    "sdpo": (SdpoConfig, "binac_fast.methods.sdpo.method:Sdpo"),
}


def method_class(name: str, objects: Objects = NO_OBJECTS) -> "type[Method[Any]]":
    """The class that a value of --method names."""
    if is_own(name):
        from binac_fast.methods.own import own_method

        return own_method(name, objects)
    if name not in METHODS:
        raise UserError(f"unknown method {name!r}; choose from {', '.join(METHODS)}, or give FILE.py:CLASS")
    return resolve_name(METHODS[name][1])


def built_in_name(kind: type[Config]) -> str | None:
    """The built-in method whose settings are nearest among a config class's bases. A subclass gets its defaults."""
    names = {settings: name for name, (settings, _) in METHODS.items()}
    return next((names[base] for base in kind.__mro__ if base in names), None)


def config_class(name: str, objects: Objects = NO_OBJECTS) -> type[Config]:
    """The class of the method's settings. For a built-in method, this does not load torch."""
    return METHODS[name][0] if name in METHODS else method_class(name, objects).Config

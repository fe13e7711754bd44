"""Finding a reward function by name."""

import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType

from binac_fast.errors import UserError
from binac_fast.rewards.calling import RewardFunction, describe
from binac_fast.rewards.choice import choice_reward
from binac_fast.rewards.code import code_reward
from binac_fast.rewards.ifeval import ifeval_reward
from binac_fast.rewards.math import math_reward

_BUILT_IN: dict[str, RewardFunction] = {
    "math_reward": math_reward,
    "choice_reward": choice_reward,
    "code_reward": code_reward,
    "ifeval_reward": ifeval_reward,
}


def load_reward(name: str) -> RewardFunction:
    """The function that "FILE.py:FUNC" names, or a built-in grader."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py") or not attribute:
        raise UserError(f"reward {name!r} is neither FILE.py:FUNC nor one of {', '.join(_BUILT_IN)}")
    function = getattr(import_file(file, "reward"), attribute, None)
    if not callable(function) or isinstance(function, type):
        raise UserError(f"reward file {file} has no function {attribute!r}")
    return function


def import_file(file: str, role: str) -> ModuleType:
    """Run a user's file once for each content, under a name that hides no real module."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"{role} file {file} does not exist")
    source = path.read_bytes()
    name = f"binac_{role}_{zlib.crc32(bytes(path) + source):08x}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files beside it
    try:
        # Not the loader: its cached bytecode would miss an edit within the same second.
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise UserError(f"{role} file {path} failed to load: {describe(error)}") from error
    return module

"""--target-modules. A projection whose A and B are both zero gets no gradient, and is not exported."""

import re
from collections.abc import Sequence
from pathlib import Path

from binac_fast.errors import UserError
from binac_fast.model.architecture import Architecture
from binac_fast.model.lora import Adapter, adapted_modules


def target_modules(targets: Sequence[str] | None, spec: Architecture) -> set[str]:
    """Return the targeted modules' full names. As in PEFT, a target is the end of a name, or a regex for all of it."""
    modules = adapted_modules(spec)
    if targets is None:
        return set(modules)
    found = {target: {module for module in modules if _matches(target, module)} for target in targets}
    unmatched = [target for target, matches in found.items() if not matches]
    if unmatched or not found:
        fault = f"{unmatched[0]!r} matches no layer that can be adapted" if found else "is empty"
        kinds = dict.fromkeys(module.rpartition(".")[2] for module in modules)
        raise UserError(f"--target-modules {fault}; choose from {', '.join(kinds)}")
    return set().union(*found.values())


def keep_targets(adapter: Adapter, targets: Sequence[str], read_from: Path | None) -> None:
    """Zero the other projections of a fresh adapter. A stored one must adapt exactly the targets."""
    wanted = target_modules(targets, adapter.spec)
    for name, tensor in adapter.views().items():
        module, _, factor = name.removeprefix("base_model.model.").rpartition(".lora_")
        if read_from is None and module not in wanted:
            tensor.zero_()
        elif factor.startswith("A") and bool(tensor.any()) != (module in wanted):
            raise UserError(f"the adapter {read_from} and --target-modules differ in {module}; leave the setting out")
    adapter.refresh()


def _matches(target: str, module: str) -> bool:
    try:
        return module.endswith(f".{target}") or re.fullmatch(target, module) is not None
    except re.error:
        return False

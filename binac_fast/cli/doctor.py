"""`binac doctor`: the start-up checks, printed, on a real model or on a small random one of each family."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any, get_args

import torch

from binac_fast.engine.self_check import example_contexts, run_checks
from binac_fast.errors import UserError
from binac_fast.model.chat import Context
from binac_fast.model.decoder import Decoder
from binac_fast.model.families import FAMILIES, describe
from binac_fast.model.loading import Pretrained, RandomWeights
from binac_fast.model.lora import Scope
from binac_fast.model.runtime import Runtime, choose_device


def doctor(model: str | None = None, device: str | None = None, dtype: str | None = None) -> None:
    runtime = Runtime.on(choose_device(device), dtype=dtype)
    runtime.require_support()
    packages = ["torch", "transformers"] + (["triton"] if runtime.fused else [])
    hardware = torch.cuda.get_device_name() if runtime.fused else f"CPU, {torch.get_num_threads()} threads"
    print(f"{hardware}; {', '.join(f'{name} {version(name)}' for name in packages)}")
    failed = 0
    for name, decoder, contexts in _models(model, runtime):
        checks = list(run_checks(decoder, contexts, get_args(Scope)))
        faults, closest = [check for check in checks if not check.passed], max(checks, key=lambda c: c.value / c.limit)
        print(f"{name}: {len(checks) - len(faults)} of {len(checks)} checks passed")
        for check in faults or [closest]:
            print(f"  {'FAIL' if faults else 'closest:'} {check.name}: {check.value:.2g} (limit {check.limit:.2g})")
        failed += len(faults)
    if failed:
        raise UserError(f"{failed} checks failed; train with --kernels torch on this machine")


def small_config(model_type: str) -> Any:
    """Two layers with the family's real head size, and a window short enough to matter."""
    sizes = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    sizes |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return FAMILIES[model_type].example_config(model_type, **sizes, **heads)


def _models(model: str | None, runtime: Runtime) -> Iterator[tuple[str, Decoder, list[Context]]]:
    if model:
        files = Pretrained(model)
        yield files.name, files.decoder(runtime), example_contexts(files.chat())
        return
    contexts = [Context((*range(10, 50), *range(start, start + 30), 7, 8), header=70) for start in (100, 200)]
    for model_type in FAMILIES:
        spec = describe(small_config(model_type))
        yield f"random {model_type}", Decoder(spec, RandomWeights(spec), runtime), contexts

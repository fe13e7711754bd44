"""The same model and adapters in transformers and PEFT."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from bench.inputs import randomise
from bench.workloads import ALPHA, RANK, Workload
from binac_fast.errors import first_line
from binac_fast.model.families import describe
from binac_fast.model.lora import Adapter
from binac_fast.model.runtime import Runtime


def load_base(work: Workload, model: str, note: Callable[[str], None] | None = None) -> Any:
    """With `note`, it has those of transformers' default Hub kernels that load here, and `note` is told which."""
    base = AutoModelForCausalLM.from_pretrained(model, dtype=work.dtype, attn_implementation="sdpa")
    by_default, base.use_kernels = base.use_kernels, False  # or the next change of mode would fetch them
    base.to(work.device)
    if note and work.table == "gpu":
        note(f"the peer's Hub kernels: {_add_hub_kernels(base) if by_default else 'not asked for by transformers'}")
    return base


def _add_hub_kernels(base: Any) -> str:
    from kernels import get_kernelized_layers

    failure = ""
    try:
        base.use_kernels = True
        base.train().eval()  # each mode has kernels of its own
    except Exception as error:  # offline, or no build for this torch
        base.use_kernels, failure = False, f" ({type(error).__name__}: {first_line(error)})"
    found = get_kernelized_layers(base)
    repos = sorted({str(kernel.repo) for kernel in (*found.layers.values(), *found.funcs.values())})
    return ("; ".join(repos) or "none loaded") + failure


def add_liger(base: Any) -> None:
    """Liger's norms, RoPE and gated activation, in place of the Hub's."""
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    MODEL_TYPE_TO_APPLY_LIGER_FN[base.config.model_type](model=base, fused_linear_cross_entropy=False)


def lora_model(base: Any, names: Sequence[str], header: Sequence[int] | None = None) -> Any:
    """`header` makes them Activated LoRA. They take the model's dtype, which in bf16 spares PEFT its casts."""
    from peft import LoraConfig, get_peft_model

    def config() -> Any:
        invocation = None if header is None else list(header)
        return LoraConfig(
            task_type="CAUSAL_LM",
            r=RANK,
            lora_alpha=ALPHA,
            target_modules="all-linear",
            alora_invocation_tokens=invocation,
        )

    model = get_peft_model(base, config(), names[0], autocast_adapter_dtype=False)
    for name in names[1:]:
        model.add_adapter(name, config(), autocast_adapter_dtype=False)
    return model


def with_adapters(base: Any, names: Sequence[str], header: Sequence[int] | None = None) -> Any:
    """A `lora_model` with the weights that our adapters have."""
    from peft import set_peft_model_state_dict

    spec, runtime, model = describe(base.config), Runtime.on("cpu", "torch"), lora_model(base, names, header)
    for name in names:
        set_peft_model_state_dict(model, randomise(Adapter(spec, runtime, RANK, ALPHA), name).tensors(), name)
    return model


def factors(model: Any, name: str) -> list[Tensor]:
    """An adapter's parameters, in the order of `Ours.gradient`."""
    return [weight for key, weight in sorted(model.named_parameters()) if key.endswith(f".{name}.weight")]


def flat(gradients: Sequence[Any]) -> Tensor:
    return torch.cat([gradient.flatten() for gradient in gradients]).float().cpu()

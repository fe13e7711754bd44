"""How the supported architectures differ, read from a transformers config into one description."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from binac_fast.errors import UserError

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Family:
    gemma: bool = False  # norms scale by (1 + w) in fp32, and embeddings by √H
    output_norms: bool = False  # a norm after attention and after the MLP as well as before
    qk_norm: bool = False
    attention_softcap: bool = False
    windows: bool = False  # some layers may attend to a sliding window


FAMILIES = {
    "llama": Family(),
    "qwen2": Family(windows=True),
    "qwen3": Family(qk_norm=True, windows=True),
    "gemma": Family(gemma=True),
    "gemma2": Family(gemma=True, output_norms=True, attention_softcap=True, windows=True),
    "gemma3_text": Family(gemma=True, output_norms=True, qk_norm=True, windows=True),
}
ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
STATIC_ROPE = ("default", "linear", "llama3", "yarn")  # the others change with the sequence's length
# The settings of a config class that `describe` reads, or that do not change the computation. The others must keep
# their defaults, so that a setting which a later transformers adds is refused.
KNOWN_SETTINGS = {
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "tie_word_embeddings", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "query_pre_attn_scalar", "attention_bias", "mlp_bias"),
    *("hidden_act", "hidden_activation", "attn_logit_softcapping", "final_logit_softcapping", "rope_parameters"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers", "sliding_window_pattern"),
    *("max_position_embeddings", "bos_token_id", "eos_token_id", "pad_token_id", "attention_dropout"),
    *("initializer_range", "pretraining_tp", "use_cache", "cache_implementation"),
}


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # [D/2] fp32
    gain: float


@dataclass(frozen=True)
class Packing:
    """Projections that read the same input and run as one GEMM."""

    inputs: int
    outputs: dict[str, int]  # by the module's name in a transformers layer


@dataclass(frozen=True, eq=False)
class ModelSpec:
    family: Family
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    activation: Activation
    norm_eps: float
    attention_scale: float
    attention_softcap: float | None
    logit_softcap: float | None
    tied: bool
    windows: tuple[int | None, ...]  # a layer each
    ropes: tuple[Rope, ...]  # a layer each; layers of one type share the object

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def packings(self) -> dict[str, Packing]:
        q, kv, wide = self.heads * self.head_size, self.kv_heads * self.head_size, self.intermediate
        return {
            "qkv": Packing(self.hidden, {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}),
            "out": Packing(q, {"self_attn.o_proj": self.hidden}),
            "gate_up": Packing(self.hidden, {"mlp.gate_proj": wide, "mlp.up_proj": wide}),
            "down": Packing(wide, {"mlp.down_proj": self.hidden}),
        }


def require_family(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(f"the architecture {model_type!r} is not supported; supported: {', '.join(FAMILIES)}")
    return FAMILIES[model_type]


def describe(config: Any) -> ModelSpec:
    family = require_family(config.model_type)
    if unread := _unread_settings(config):
        raise UserError(f"a model whose config sets {unread[0]} is not supported")
    activation = getattr(config, "hidden_activation" if family.output_norms else "hidden_act")
    if family.gemma and activation == "gelu":  # Gemma 1's published config means the tanh form
        activation = "gelu_pytorch_tanh"
    if activation not in ACTIVATIONS:
        raise UserError(f"the activation {activation!r} is not supported; supported: {', '.join(ACTIVATIONS)}")

    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - {"full_attention", *["sliding_attention"] * family.windows}:
        raise UserError(f"a {config.model_type} model with {min(unknown)!r} in layer_types is not supported")
    ropes = {kind: _rope(config, kind, head_size) for kind in set(kinds)}
    return ModelSpec(
        family=family,
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        max_positions=config.max_position_embeddings,
        activation=ACTIVATIONS[activation],
        norm_eps=config.rms_norm_eps,
        attention_scale=(config.query_pre_attn_scalar if family.output_norms else head_size) ** -0.5,
        attention_softcap=config.attn_logit_softcapping if family.attention_softcap else None,
        logit_softcap=config.final_logit_softcapping if family.output_norms else None,
        tied=config.tie_word_embeddings,
        windows=tuple(config.sliding_window if kind == "sliding_attention" else None for kind in kinds),
        ropes=tuple(ropes[kind] for kind in kinds),
    )


def biased_modules(config: Any) -> set[str]:
    """The projections to which transformers gives a bias."""
    if config.model_type == "qwen2":
        return {"q_proj", "k_proj", "v_proj"}
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"] * bool(config.attention_bias)
    return {*attention, *["gate_proj", "up_proj", "down_proj"] * (config.model_type == "llama" and config.mlp_bias)}


def drops_softcap(config: Any) -> bool:
    """Whether a transformers model runs under SDPA, which leaves out the attention softcap that its config sets."""
    capped = FAMILIES.get(config.model_type, Family()).attention_softcap and config.attn_logit_softcapping
    return bool(capped) and config._attn_implementation == "sdpa"


def _unread_settings(config: Any) -> list[str]:
    """Those that would make transformers compute something else than we do."""
    from transformers import PreTrainedConfig

    settings, general = config.to_dict(), PreTrainedConfig().to_dict()
    own = {name: value for name, value in type(config)().to_dict().items() if name not in general and name[0] != "_"}
    defaults = own | dict.fromkeys(("quantization_config", "per_layer_config", "use_bidirectional_attention"))
    unread = [
        name
        for name, default in (defaults | {"is_causal": True}).items()
        if name not in KNOWN_SETTINGS and (settings.get(name, default) or None) != (default or None)
    ]
    return unread + ["auto_map, to run code of its own"] * ("AutoModelForCausalLM" in (settings.get("auto_map") or ()))


def _rope(config: Any, kind: str, head_size: int) -> Rope:
    per_kind = kind in config.rope_parameters
    parameters = config.rope_parameters[kind] if per_kind else config.rope_parameters
    rope_type = parameters["rope_type"]
    if rope_type not in STATIC_ROPE:
        raise UserError(f"the RoPE type {rope_type!r} is not supported; supported: {', '.join(STATIC_ROPE)}")
    if (parameters.get("partial_rotary_factor") or 1) != 1:
        raise UserError("a model whose config sets partial_rotary_factor is not supported")
    if rope_type == "default":
        return Rope(1.0 / parameters["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size), 1.0)
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return Rope(*ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=kind if per_kind else None))

"""What the families have in common. Each overrides what it does differently."""

from collections.abc import Collection, Iterator
from typing import Any, ClassVar

from binac_fast.errors import UserError
from binac_fast.model.families.rope import read_rope, require_static_rope, rope_settings
from binac_fast.model.families.spec import Activation, ModelSpec, Rope

FULL, SLIDING = "full_attention", "sliding_attention"
ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
COMMON_SETTINGS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "tie_word_embeddings", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act", "attention_bias", "mlp_bias"),
    *("layer_types", "sliding_window", "rope_parameters", "max_position_embeddings", "attention_dropout"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "initializer_range", "use_cache", "cache_implementation"),
)
BIASES = {"attention_bias": ("q_proj", "k_proj", "v_proj", "o_proj"), "mlp_bias": ("gate_proj", "up_proj", "down_proj")}
SHORT_WINDOW = {"sliding_window": 32, "layer_types": [SLIDING, FULL]}  # for an example


class Family:
    """A reader of one model's config. By itself it describes a Llama without biases."""

    # Beside COMMON_SETTINGS, those of the config class that are read, or that do not change the computation. The others
    # must keep their defaults, so that a setting which a later transformers adds is refused.
    settings: ClassVar[tuple[str, ...]] = ()
    bias_settings: ClassVar[tuple[str, ...]] = ()  # those of BIASES that transformers heeds
    allowed_layer_types: ClassVar[tuple[str, ...]] = (FULL,)
    ported_class: ClassVar[str | None] = None  # the authors' own code, if transformers has taken it over
    partial_rope: ClassVar[bool] = False  # whether transformers heeds `partial_rotary_factor`
    tower: ClassVar[str | None] = None  # as in ModelSpec
    example: ClassVar[dict[str, Any]] = {"head_dim": 128}  # what `binac doctor` sets in a small model

    def __init__(self, config: Any) -> None:
        self.config = config  # of the text model

    @classmethod
    def make_config(cls, model_type: str, /, **settings: Any) -> Any:
        """Return the config that transformers makes of a config.json with these settings."""
        from transformers import AutoConfig

        return AutoConfig.for_model(model_type, **settings)

    @classmethod
    def example_config(cls, model_type: str, /, **sizes: Any) -> Any:
        return cls.make_config(model_type, **sizes | cls.example)

    def describe(self) -> ModelSpec:
        config = self.config
        if unsupported := next(self.unsupported(), None):
            raise UserError(f"a model whose config sets {unsupported} is not supported")
        if (activation := self.activation()) not in ACTIVATIONS:
            raise UserError(f"the activation {activation!r} is not supported; supported: {', '.join(ACTIVATIONS)}")
        return ModelSpec(
            vocabulary=config.vocab_size,
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=self.head_size(),
            rotary_size=self.rotary_size(),
            max_positions=config.max_position_embeddings,
            activation=ACTIVATIONS[activation],
            norm_eps=config.rms_norm_eps,
            attention_scale=self.head_size() ** -0.5,
            attention_softcap=self.attention_softcap(),
            logit_softcap=self.logit_softcap(),
            logit_divisor=self.logit_divisor(),
            tied=self.tied(),
            windows=self.windows(),
            ropes=self.ropes(),
            tower=self.tower,
        )

    def unsupported(self) -> Iterator[str]:
        """The settings under which transformers would compute something else than we do."""
        return unsupported_settings(self.config, (*COMMON_SETTINGS, *self.settings), self.ported_class)

    def tied(self) -> bool:
        return self.config.tie_word_embeddings

    def activation(self) -> str:
        return self.config.hidden_act

    def head_size(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    def rotary_size(self) -> int:
        if self.partial_rope:
            size = int(self.head_size() * (share := self.config.rope_parameters.get("partial_rotary_factor", 1.0)))
            if size % 2 or not 0 < size <= self.head_size():
                raise UserError(f"a partial_rotary_factor of {share} is not supported with heads of {self.head_size()}")
            return size
        if any((rope_settings(self.config, t).get("partial_rotary_factor") or 1) != 1 for t in self.layer_types()):
            raise UserError(f"a {self.config.model_type} model with a partial_rotary_factor is not supported")
        return self.head_size()

    def attention_softcap(self) -> float | None:
        return None

    def logit_softcap(self) -> float | None:
        return None

    def logit_divisor(self) -> float:
        return 1.0

    def layer_types(self) -> list[str]:
        types = getattr(self.config, "layer_types", None) or [FULL] * self.config.num_hidden_layers
        if unknown := set(types) - set(self.allowed_layer_types):
            raise UserError(f"a {self.config.model_type} model with {min(unknown)!r} in layer_types is not supported")
        return types

    def windows(self) -> tuple[int | None, ...]:
        return tuple(self.config.sliding_window if kind == SLIDING else None for kind in self.layer_types())

    def ropes(self) -> tuple[Rope, ...]:
        ropes = {kind: self.rope(kind) for kind in set(self.layer_types())}
        return tuple(ropes[kind] for kind in self.layer_types())

    def rope(self, layer_type: str) -> Rope:
        if not self.has_long_rope():
            require_static_rope(rope_settings(self.config, layer_type)["rope_type"])
        return read_rope(self.config, layer_type, self.head_size(), self.rotary_size())

    def has_long_rope(self) -> bool:
        return False

    def biased_modules(self) -> set[str]:
        """The projections to which transformers gives a bias."""
        return {module for name in self.bias_settings if getattr(self.config, name) for module in BIASES[name]}

    def weight_name(self, stored: str) -> str:
        """Return the name that a tensor of the checkpoint has in a text-only model."""
        return stored


def unsupported_settings(config: Any, known: Collection[str], ported_class: str | None = None) -> Iterator[str]:
    """Yield the settings that are not `known` and differ from their defaults, and any that asks for remote code."""
    from transformers import PreTrainedConfig

    settings, general = config.to_dict(), PreTrainedConfig().to_dict()
    own = {name: value for name, value in type(config)().to_dict().items() if name not in general and name[0] != "_"}
    defaults = own | dict.fromkeys(("quantization_config", "per_layer_config", "use_bidirectional_attention"))
    for name, default in (defaults | {"is_causal": True}).items():
        if name not in known and (settings.get(name, default) or None) != (default or None):
            yield name
    code = (settings.get("auto_map") or {}).get("AutoModelForCausalLM")
    if code and str(code).rpartition("--")[2] != ported_class:  # the repository may stand in front
        yield "auto_map, to run code of its own"

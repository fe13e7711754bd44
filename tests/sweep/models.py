"""A tiny random model of any of transformers' types, shrunk from that type's default config."""

from copy import deepcopy
from functools import cache

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.sweep.settings import SETTINGS, SIZES, UNSET, VARIANTS
from tests.tiny import CHATML, make_tokenizer

MOST_PARAMETERS = 8_000_000
TOKEN_IDS = {"pad_token_id": 0, "eos_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": 1}


def auto_class(config):
    """A multimodal type is published whole, even where transformers can open its text model alone."""
    whole = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if whole else AutoModelForCausalLM


def shrunk(default, overrides):
    """A config of the same class, with small sizes and a layer of each kind.

    Nested configs are shrunk too. The override for one of them is its own overrides, or another model type.
    """
    values, small = default.to_dict(), {}
    given = deepcopy(SETTINGS.get(default.model_type, {}) | overrides)
    depth = values.get("num_hidden_layers")
    per_layer = {name: value for name, value in values.items() if isinstance(value, list) and len(value) == depth}
    layers = given.get("num_hidden_layers") or max([2, *(len(set(map(str, kinds))) for kinds in per_layer.values())])
    for name, value in values.items():
        if name in default.sub_configs and (value is not None or name in given):
            inner = given.pop(name, {})
            if isinstance(inner, str):
                small[name] = shrunk(AutoConfig.for_model(inner), {})
            else:
                small[name] = shrunk(getattr(default, name) or default.sub_configs[name](), inner)
        elif name in SIZES and (type(value) in (int, float) or (value is None and name in UNSET)):
            small[name] = layers if SIZES[name] == "layers" else SIZES[name]
        elif name in TOKEN_IDS and value is not None:
            small[name] = TOKEN_IDS[name]
        elif name in per_layer:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            small[name] = [SIZES.get(name, kind) for kind in (kinds * layers)[:layers]]
        elif name == "rope_parameters" and value:
            small[name] = short_rope(value)
    if "qk_rope_head_dim" in small and "kv_lora_rank" in small:  # latent attention derives its head size
        small.pop("head_dim", None)
        small["num_key_value_heads"] = SIZES["num_attention_heads"]
    return type(default)(**{name: value for name, value in (small | given).items() if value is not ...})


def short_rope(parameters):
    """The same RoPE, whose original context ends within a short prompt."""
    short = {name: short_rope(value) if isinstance(value, dict) else value for name, value in parameters.items()}
    small = {"original_max_position_embeddings": 16, "mrope_section": [2, 1, 1]}
    return short | {name: value for name, value in small.items() if name in short}


def tiny_model(name, **overrides):
    """`name` is a model type or a key of VARIANTS. The overrides are settings of its config."""
    model_type, settings = VARIANTS.get(name, (name, {}))
    config = shrunk(AutoConfig.for_model(model_type), settings | overrides)
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in auto_class(config).from_config(deepcopy(config)).parameters())
    if size > MOST_PARAMETERS:
        raise ValueError(f"the shrunk config of {name} still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32)
    with torch.no_grad():  # the usual small weights and zero gates would hide mistakes
        for key, parameter in model.named_parameters():
            if key.endswith("A_log"):  # a recurrent state must not fade at once
                parameter.uniform_(-5, -2)
            elif parameter.ndim > 1 and parameter.is_floating_point():
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            elif parameter.is_floating_point():
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def save_tiny(folder, name, template=CHATML, **overrides):
    """Save the model and a tokenizer, as a user's model would be."""
    tiny_model(name, **overrides).save_pretrained(folder)
    _tokenizer(template).save_pretrained(folder)
    return folder


def load_stock(folder):
    """The model as plain transformers opens it, with the attention that omits nothing."""
    auto = auto_class(AutoConfig.from_pretrained(folder))
    return auto.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


_tokenizer = cache(make_tokenizer)

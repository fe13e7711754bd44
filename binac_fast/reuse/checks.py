"""Which models give the same numbers on a forest as on separate rows. All others are refused."""

from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from binac_fast.errors import UserError
from binac_fast.model.families import drops_softcap, family_of, require_static_rope


def causal_lm(model: nn.Module) -> Any:
    """Find the transformers model inside any wrappers, such as PEFT's and DDP's, check it, and return it."""
    for module in model.modules():
        for config in getattr(module, "peft_config", {}).values():
            _check_adapter(config)
        if isinstance(module, PreTrainedModel):
            _check_architecture(module)
            _check_head(module.get_output_embeddings())
            _check_noise(module)
            return module
    raise UserError(f"the model must be a transformers causal LM or a wrapper of one, not a {type(model).__name__}")


def own_forward(module: nn.Module) -> str:
    """The name of the module's own `forward`, which accelerate's hook for devices and offloading moves aside."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def _check_adapter(config: Any) -> None:
    if config.peft_type != "LORA":
        raise UserError(f"of PEFT's methods only LoRA is supported, not {type(config).__name__}")
    if config.alora_invocation_tokens:
        raise UserError("Activated LoRA is not supported: it would search the packed tokens for its invocation")
    for variant in ("velora_config", "monteclora_config"):  # one takes statistics over the batch, the other draws noise
        if getattr(config, variant, None):
            raise UserError(f"LoRA with {variant} is not supported")


def _check_architecture(lm: Any) -> None:
    config = lm.config
    if (family := family_of(config)).tower:
        raise UserError(f"the architecture {config.model_type!r} is not supported here: it also reads images")
    family.layer_types()  # refuses windows on which transformers' masks and its attention's arguments disagree
    stock = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]
    if not isinstance(lm, getattr(transformers, stock)):
        raise UserError(f"the model must be transformers' own {stock}, not {type(lm).__module__}.{type(lm).__name__}")
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise UserError("bidirectional attention is not supported: a prefix would depend on what follows it")
    if drops_softcap(config):
        raise UserError('SDPA leaves out this model\'s attention softcap; load it with attn_implementation="eager"')
    rope = lm.model.rotary_emb.rope_type  # in Gemma 3, one for each type of layer
    for kind in rope.values() if isinstance(rope, dict) else [rope]:
        require_static_rope(kind)


def _check_head(head: Any) -> None:
    if getattr(getattr(head, own_forward(head)), "__func__", None) is not nn.Linear.forward:
        raise UserError("lm_head must be a plain nn.Linear: no LoRA, modules_to_save, quantisation or own forward")
    if head.bias is not None:
        raise UserError("an lm_head with a bias is not supported")


def _check_noise(lm: nn.Module) -> None:
    for name, module in lm.named_modules():
        for setting in ["p"] if isinstance(module, nn.Dropout) else ["attention_dropout", "neftune_noise_alpha"]:
            if module.training and (value := getattr(module, setting, 0)):
                raise UserError(
                    f"{name} has {setting}={value}, and rows that share a token would share its noise: "
                    "set it to 0, or call model.eval()"
                )

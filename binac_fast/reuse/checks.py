"""Which models give the same numbers on a forest as on separate rows: the general decoder's, with plain adapters."""

import re
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import PreTrainedModel

from binac_fast.errors import UserError
from binac_fast.model.general.flat import FlatModel, configs_of, text_modules
from binac_fast.model.general.passes import own_forward
from binac_fast.model.general.stock import stock_classes
from binac_fast.model.general.support import examining, require_independent_branches
from binac_fast.model.general.survey import Survey, survey

NOISE = re.compile("p|.*(drop|jitter|noise).*")  # the names of such settings of a module. nn.Dropout's is p

_surveys: WeakKeyDictionary[nn.Module, Survey] = WeakKeyDictionary()


def causal_lm(model: nn.Module) -> Any:
    """Find the transformers model inside any wrappers, such as PEFT's and DDP's, and check it without running it."""
    for module in model.modules():
        for config in getattr(module, "peft_config", {}).values():
            _check_adapter(config)
        if isinstance(module, PreTrainedModel):
            _check_class(module)
            _check_head(module.get_output_embeddings())
            _check_noise(module)
            return module
    raise UserError(f"the model must be a transformers causal LM or a wrapper of one, not a {type(model).__name__}")


def surveyed(wrapped: nn.Module) -> tuple[FlatModel, Survey]:
    """Check a model. The first time, that takes a few short passes through its wrappers."""
    lm = causal_lm(wrapped)
    with examining(lm.config):
        model = FlatModel(lm)
        # A wrapper around a layer, such as a checkpoint's, changes the names that a survey goes by.
        if lm not in _surveys or _surveys[lm].sites.keys() - model.names.values():
            with torch.no_grad(), model.evaluating():
                found = survey(model, wrapped)
                require_independent_branches(model, wrapped)
            _surveys[lm] = found
    implementations = {config._attn_implementation for config in configs_of(text_modules(lm).values())}
    if "sdpa" in implementations and any(site.shape.softcap for site in _surveys[lm].sites.values()):
        raise UserError('SDPA leaves out this model\'s attention softcap; load it with attn_implementation="eager"')
    return model, _surveys[lm]


def _check_adapter(config: Any) -> None:
    if config.peft_type != "LORA":
        raise UserError(f"of PEFT's methods only LoRA is supported, not {type(config).__name__}")
    if config.alora_invocation_tokens:
        raise UserError("Activated LoRA is not supported: it would search the packed tokens for its invocation")
    for variant in ("velora_config", "monteclora_config"):  # one takes statistics over the batch, the other draws noise
        if getattr(config, variant, None):
            raise UserError(f"LoRA with {variant} is not supported")


def _check_class(lm: Any) -> None:
    if not isinstance(lm, stock := stock_classes(lm.config)):
        own, given = stock[0].__name__, f"{type(lm).__module__}.{type(lm).__name__}"
        raise UserError(f"the model must be transformers' own {own}, not {given}")


def _check_head(head: Any) -> None:
    """The survey compares a subclass that transformers defines with nn.Linear."""
    stock = type(head).forward if type(head).__module__.startswith("transformers.models.") else nn.Linear.forward
    if head is None or getattr(getattr(head, own_forward(head)), "__func__", None) is not stock:
        raise UserError("lm_head must be a plain nn.Linear: no LoRA, modules_to_save, quantisation or own forward")


def _check_noise(lm: nn.Module) -> None:
    for name, module in text_modules(lm).items():
        for setting, value in vars(module).items() if module.training else ():
            if type(value) in (int, float) and value and NOISE.fullmatch(setting):
                raise UserError(
                    f"{name} has {setting}={value}, and rows that share a token would share its noise: "
                    "set it to 0, or call model.eval()"
                )

"""The same decode pass and update in transformers + PEFT + Liger."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from bench.ledger.device import META
from bench.ledger.passes import Call, Sizes, update_of
from bench.peers.losses import liger_logits_loss
from bench.peers.models import add_liger, lora_model
from bench.peers.peft_update import PeftUpdate

MICRO_BATCH_ROWS = 8


@contextmanager
def _base(config: Any) -> Iterator[Any]:
    with META:
        base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    with patch.dict(vars(import_module(type(base).__module__))):  # in which Liger replaces functions
        add_liger(base)
        yield base


@contextmanager
def decode(config: Any, sizes: Sizes) -> Iterator[Call]:
    """A step of `generate` as TRL runs it: a live adapter and the dynamic cache, which each step copies."""
    with _base(config) as base, torch.no_grad():
        model = lora_model(base, ["actor"]).eval()
        ids = torch.zeros(sizes.decode_rows, sizes.decode_length - 1, dtype=torch.int64, device=META)
        name = "cache" if "cache" in inspect.signature(base.forward).parameters else "past_key_values"
        forward = partial(model, use_cache=True, logits_to_keep=1, **{name: DynamicCache(config=config)})
        forward(input_ids=ids)
        yield lambda: forward(input_ids=ids[:, :1]).logits[:, -1].float().softmax(-1).multinomial(1)


@contextmanager
def update(config: Any, sizes: Sizes) -> Iterator[Call]:
    """Activated LoRA on separate rows, each of which computes its own context."""
    with _base(config) as base:
        peer = PeftUpdate(lora_model(base, ["actor"], header=[0]), liger_logits_loss)
        yield partial(peer.backward, update_of(sizes, config.vocab_size), MICRO_BATCH_ROWS)

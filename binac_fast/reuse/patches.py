"""The two things that change in a transformers model for the length of one forward pass: attention and the head."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from binac_fast.errors import UserError
from binac_fast.model.families import family_of
from binac_fast.reuse.checks import own_forward
from binac_fast.reuse.packing import Packed
from binac_kernels import token_logprobs, tree_attention, tree_layout

IMPLEMENTATION = "binac_tree"
CHECKPOINT_FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")  # transformers', and torch's wrapper's


class ForestPass:
    """One pass over a forest. It reaches attention as a keyword argument, so a checkpoint keeps it for its replay."""

    def __init__(self, lm: Any, packed: Packed, temperature: float) -> None:
        self.lm, self.packed, self.family = lm, packed, family_of(lm.config)
        self.temperature, self.softcap = temperature * self.family.logit_divisor(), self.family.logit_softcap()
        self.layout = cache(partial(tree_layout, packed.forest))
        self.layers_attended = 0
        self._scores: Tensor | None = None

    def run(self, model: nn.Module, device: torch.device) -> Tensor:
        """Return the log-probs and the entropies, as [2, predictions].

        They leave the model in place of its logits, so that wrappers such as DDP see the head's weight being used.
        """
        forest = self.packed.forest
        with self._patched():
            scores = model(
                input_ids=forest.tokens[None].to(device),
                position_ids=forest.positions[None].to(device),
                # A 4D mask reaches the layers as it is. Any other attention fails on this one, and mixes no branches.
                attention_mask=torch.empty(0, 0, 0, 0, dtype=torch.bool, device=device),
                use_cache=False,
                return_dict=True,
                forest_pass=self,
            ).logits
        if self.layers_attended != len(self.lm.model.layers):
            raise UserError("the model's layers were patched, and do not all use transformers' attention interface")
        if self._scores is None or not _same(scores, self._scores):
            raise UserError("the model's logits are not those of its lm_head: a hook or a subclass changes them")
        return scores

    @contextmanager
    def _patched(self) -> Iterator[None]:
        config, head = self.lm.config, self.lm.get_output_embeddings()
        with _tree_attention(config), ExitStack() as stack:
            stack.enter_context(_swapped(head, own_forward(head), partial(self._score, head)))
            for setting, neutral in self.family.plain_logits.items():  # the head applies them
                stack.enter_context(_swapped(config, setting, neutral))
            for module in self.lm.modules():
                for name in vars(module).keys() & CHECKPOINT_FUNCTIONS:
                    stack.enter_context(_swapped(module, name, partial(_checkpoint, config, getattr(module, name))))
            yield

    def _score(self, head: nn.Linear, hidden: Tensor) -> Tensor:
        device = head.weight.device
        rows = hidden[0].to(device).index_select(0, self.packed.parents.to(device))
        targets = self.packed.targets.to(device)
        scores = torch.stack(token_logprobs(rows, head.weight, targets, self.temperature, self.softcap))
        self._scores = scores.detach().clone()
        return scores


def _same(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.allclose(a, b.to(a.device), 0, 0, equal_nan=True)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    *,
    forest_pass: ForestPass,
    scaling: float,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attend over the forest. The inputs are [1, heads, T, D], and the output is [1, T, heads, D]."""
    forest_pass.layers_attended += 1
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    layout = forest_pass.layout(device=q.device)
    return tree_attention(q, k, v, layout, scale=scaling, softcap=softcap, window=sliding_window)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)


@contextmanager
def _tree_attention(config: Any) -> Iterator[None]:
    previous, config._attn_implementation = config._attn_implementation, IMPLEMENTATION
    try:
        with torch.compiler.set_stance("force_eager"):  # a compiled model would be compiled again for every forest
            yield
    finally:
        config._attn_implementation = previous


def _checkpoint(config: Any, checkpoint: Any, layer: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """The backward pass replays the layer after the model has been restored, so the layer switches attention itself."""

    def on_the_forest(*arguments: Any, **keywords: Any) -> Any:
        with _tree_attention(config):
            return layer(*arguments, **keywords)

    return checkpoint(on_the_forest, *arguments, **keywords)


@contextmanager
def _swapped(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(previous)

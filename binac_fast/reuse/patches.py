"""One pass of another trainer's model over a forest, with our attention and our fused head."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from binac_fast.errors import UserError
from binac_fast.model.general.attention import SINKS
from binac_fast.model.general.flat import FlatModel, uncompiled
from binac_fast.model.general.head import CHANGED_LOGITS, input_with_bias, ramp, weight_with_bias
from binac_fast.model.general.passes import Pass, changed
from binac_fast.model.general.survey import Survey
from binac_fast.reuse.packing import Packed
from binac_kernels import token_logprobs, tree_layout

CHECKPOINT_FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")  # transformers', and torch's wrapper's


class ForestPass(Pass):
    masked = True  # a checkpoint that we do not know replays the stock attention, which must then fail

    def __init__(self, model: FlatModel, survey: Survey, packed: Packed, temperature: float) -> None:
        self.model, self.survey, self.packed, self.temperature = model, survey, packed, temperature
        self._layout = cache(partial(tree_layout, packed.forest))
        self._attended: set[nn.Module] = set()

    def run(self, wrapped: nn.Module) -> Tensor:
        """Return the log-probs and the entropies, as [2, predictions].

        They leave the model in place of its logits, so that wrappers such as DDP see the head's weight being used.
        """
        lm = self.model.lm
        changes = [(lm, "forward", partial(self._with_scores, lm.forward))]
        for module in lm.modules():
            for name in vars(module).keys() & CHECKPOINT_FUNCTIONS:
                changes.append((module, name, partial(self._checkpoint, getattr(module, name))))
        with uncompiled(), changed(changes):
            scores = self.model.run_whole(self, self.packed.forest, wrapped, "auto").logits
        if len(self._attended) != len(self.survey.sites):
            raise UserError("the model's layers were patched, and do not all use transformers' attention interface")
        if scores.shape != self._scores.shape or not torch.allclose(scores, self._scores.to(scores), 0, 0, True):
            raise UserError(f"the model is not supported: {CHANGED_LOGITS}")
        return scores

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        if options.get("dropout"):
            raise UserError("attention has dropout, and rows that share a token would share it: call model.eval()")
        self._attended.add(module)
        site = self.survey.sites[self.model.names[module]]
        return site.on_forest(q, k, v, self._layout(device=q.device), None, options.get(SINKS), "auto")

    def head(self, head: nn.Linear, hidden: Tensor) -> Tensor:
        """Score the predictions. The model gets the `ramp`, to show that it still does to logits what it did before."""
        device, (scale, softcap) = head.weight.device, self.survey.finish
        rows = input_with_bias(head, hidden.to(device).index_select(0, self.packed.parents.to(device)))
        scaling = self.temperature / scale, softcap and softcap / scale
        self._scores = torch.stack(
            token_logprobs(rows, weight_with_bias(head), self.packed.targets.to(device), *scaling)
        )
        return ramp(head.out_features, device)

    def _with_scores(self, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        output = forward(*arguments, **keywords)
        if not self.survey.finish.explains(output.logits, self.model.head.out_features):
            raise UserError(f"the model is not supported: {CHANGED_LOGITS}")
        output.logits, self._scores = self._scores, self._scores.detach().clone()
        return output

    def _checkpoint(self, checkpoint: Any, layer: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """The backward pass replays the layer after the model has been restored, so the layer switches it again."""

        def on_the_forest(*arguments: Any, **keywords: Any) -> Any:
            with uncompiled(), self.model.switched(self):
                return layer(*arguments, **keywords)

        return checkpoint(on_the_forest, *arguments, **keywords)

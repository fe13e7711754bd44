"""One short pass that finds out how a transformers model attends, what takes LoRA, and what follows its head."""

import math
import re
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from binac_fast.errors import UserError
from binac_fast.model.general.attention import SINKS, Site
from binac_fast.model.general.flat import FlatModel
from binac_fast.model.general.head import Finish, ramp, require_linear
from binac_fast.model.general.limits import Limit, length_limit
from binac_fast.model.general.passes import Pass
from binac_fast.model.runtime import Attention
from binac_kernels import pack_forest, tree_layout

TOKENS = 11  # a prime, so that an input with this many rows has one for each token
# The options of transformers' attention interface that we apply, and those that do not change its result.
KNOWN_OPTIONS = {
    *("scaling", "softcap", SINKS, "sliding_window", "is_causal", "position_ids", "use_cache", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "logits_to_keep", "cache_position"),
}
IN_LAYER = re.compile(r"(.*?\.\d+)\.(.+)")  # a layer's name, and a module's within it
ROUTED = re.compile(r"(^|\.)(experts|router|gate)(\.|$)")  # an expert sees some tokens only, and a router stays frozen


@dataclass(frozen=True)
class Survey:
    """Modules go by their names, so that a survey holds for any model of the same config."""

    sites: dict[str, Site]
    linears: dict[str, tuple[int, int]]  # the inputs and outputs of the projections that take LoRA
    finish: Finish
    limit: Limit | None


def survey(model: FlatModel, wrapped: nn.Module | None = None) -> Survey:
    """Raise a `UserError` if the model's attention or head does something that ours would not."""
    names, probe, aligned = model.names, _Probe(model.names), dict[nn.Module, bool]()

    def note(linear: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        aligned[linear] = aligned.get(linear, True) and len(inputs) == 1 and inputs[0].shape[:-1].numel() == TOKENS

    known = {module for module, _, _ in model.recurrent.changes}
    with ExitStack() as hooks:
        for module, name in names.items():
            if is_linear(module) and IN_LAYER.fullmatch(name) and not ROUTED.search(name):
                hooks.enter_context(module.register_forward_pre_hook(note))
            if module not in known and any(map(_convolves, module.children())):
                hooks.enter_context(module.register_forward_pre_hook(_refuse_mixer))  # before any weight is downloaded
        logits = model.run_whole(probe, pack_forest([model.some_tokens(TOKENS)]), wrapped).logits
    if not probe.sites:
        raise UserError("none of its layers uses transformers' attention interface")
    if probe.heads != 1 or len(probe.hidden) != TOKENS:
        raise UserError("its head does not run once on each token")
    linears = {name: _sizes(module) for module, name in names.items() if aligned.get(module)}
    return Survey(probe.sites, linears, Finish.of(logits, model.head.out_features), length_limit(model.lm, probe.chunk))


def is_linear(module: nn.Module) -> bool:
    """Whether the module only multiplies by its weight and adds its bias. Most subclasses of nn.Linear do more."""
    return type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"


def _convolves(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv1d) and module.kernel_size[0] > 1


def _refuse_mixer(module: nn.Module, inputs: object) -> None:
    raise UserError(f"its {type(module).__name__} layers carry a state that we cannot follow along a branch")


def _sizes(linear: Any) -> tuple[int, int]:
    return (linear.nx, linear.nf) if isinstance(linear, Conv1D) else (linear.in_features, linear.out_features)


class _Probe(Pass):
    masked = True

    def __init__(self, names: dict[nn.Module, str]) -> None:
        self._names, self._stored = names, list[tuple[Tensor, Tensor]]()
        self.sites: dict[str, Site] = {}
        self.heads = 0
        self.chunk: int | None = None

    def mask(self, **arguments: Any) -> Tensor:
        """Return a mask that is full of its window, of 0 if it has none, or of -1 if our ops cannot apply it.

        Some models state a layer's window nowhere but in its mask.
        """
        size, device = arguments.get("local_size"), arguments.get("device")
        reach = size or 1 << 20
        query = 2 * reach + (reach - 1) // 2  # halfway through the third chunk, if the mask has chunks
        keys = torch.tensor([0, query - reach, query - reach + 1, 2 * reach - 1, 2 * reach, query, query + 1])
        zero, *place = (x.to(device) for x in (torch.tensor(0), torch.tensor(query), keys))
        seen = arguments["mask_function"](zero, zero, *place).cpu()

        def sees_from(first: int) -> bool:
            return torch.equal(seen, (first <= keys) & (keys <= query))

        window = 0 if sees_from(0) else reach if sees_from(query - reach + 1) else -1
        if window < 0 and sees_from(2 * reach):  # within the first chunk, chunked attention is causal attention
            window, self.chunk = 0, min(reach, self.chunk or reach)
        return torch.full((1, 1, TOKENS, TOKENS), window, device=device)

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        given = {name for name, value in options.items() if isinstance(value, Tensor) or value not in (None, 0)}
        if unknown := given - KNOWN_OPTIONS:
            raise UserError(f"its attention takes {', '.join(sorted(unknown))}")
        if not isinstance(mask, Tensor) or mask.dtype != torch.int64 or len(mask.unique()) != 1:
            raise UserError("its attention has a mask or a bias of its own making, or none")
        if (window := int(mask.max())) < 0:
            raise UserError("its attention is bidirectional, or has a mask other than a sliding window")
        if (name := self._names[module]) in self.sites:
            raise UserError(f"{name} attends more than once to each token")
        if not len(q) == len(k) == TOKENS:
            raise UserError("its attention has other keys than one for each token")
        scale = options.get("scaling") or q.shape[2] ** -0.5
        sizes = q.shape[1], k.shape[1], max(k.shape[2], v.shape[2])
        shape = Attention(*sizes, float(scale), options.get("softcap"), window or None, SINKS in given)
        pool = next((n for n, held in enumerate(self._stored) if all(map(Tensor.is_set_to, held, (k, v)))), None)
        self.sites[name] = Site(shape, len(self._stored) if pool is None else pool, pool is None)
        self._stored += [(k, v)] * (pool is None)
        _require_as_eager(module, self.sites[name], [q.shape, k.shape, v.shape], q.device, options)
        return q.new_zeros(TOKENS, q.shape[1], v.shape[2])

    def head(self, head: nn.Linear, hidden: Tensor) -> Tensor:
        self.hidden, self.heads = hidden, self.heads + 1
        require_linear(head)
        return ramp(head.out_features, hidden.device)


@torch.no_grad()
def _require_as_eager(
    module: nn.Module, site: Site, shapes: list[torch.Size], device: torch.device, options: dict[str, Any]
) -> None:
    """Compare with the model's own eager attention, which may read more of its module than the options say."""
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if eager is None:
        return
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    q, k, v = (draw(shape).to(device) for shape in shapes)
    q *= 8 / (site.shape.scale * math.sqrt(q.shape[2]))  # scores this large feel a softcap
    back = torch.arange(TOKENS, device=device)[:, None] - torch.arange(TOKENS, device=device)
    mask = q.new_zeros(1, 1, TOKENS, TOKENS).masked_fill((back < 0) | (back >= (site.shape.window or TOKENS)), -1e30)
    theirs = eager(module, *(x.transpose(0, 1)[None] for x in (q, k, v)), attention_mask=mask, **options)[0][0]
    layout = tree_layout(pack_forest([range(TOKENS)]), device=device)
    ours = site.on_forest(q, k, v, layout, None, options.get(SINKS), "torch")
    if (ours - theirs).norm() > 1e-3 * ours.norm():
        raise UserError(f"its {type(module).__name__} computes something other than scaled dot-product attention")

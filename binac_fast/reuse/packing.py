"""From padded rows to a forest, and from the forest's scores back to the rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from binac_fast.errors import UserError
from binac_kernels import Forest, pack_forest


@dataclass(frozen=True, eq=False)
class Packed:
    """A prediction is a node and the token after it. Equal predictions are made once."""

    forest: Forest
    parents: Tensor  # [predictions]
    targets: Tensor  # [predictions]
    scored: Tensor  # [B, L] bool
    predictions: Tensor  # [scored tokens], the index of each one's prediction

    def pad(self, values: Tensor) -> Tensor:
        """Spread values [predictions] over the rows [B, L], with 0 where nothing is scored."""
        each = values.index_select(0, self.predictions.to(values.device))
        return values.new_zeros(self.scored.shape).masked_scatter(self.scored.to(values.device), each)


def pack_rows(input_ids: Tensor, attention_mask: Tensor | None, loss_mask: Tensor | None, vocabulary: int) -> Packed:
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or input_ids.dtype not in (torch.int64, torch.int32):
        raise UserError(f"input_ids must be an int64 or int32 tensor of [rows, tokens], not {_describe(input_ids)}")
    ids = input_ids.to("cpu", torch.int64)
    real = _as_mask("attention_mask", attention_mask, ids)
    if len(unknown := ids[real & ((ids < 0) | (ids >= vocabulary))]):
        raise UserError(f"input_ids holds {int(unknown[0])} outside the padding, but the model has {vocabulary} tokens")

    positions = real.cumsum(1) - 1
    scored = _as_mask("loss_mask", loss_mask, ids) & real & (positions > 0)
    needed = real & (scored.cumsum(1) < scored.sum(1, keepdim=True))  # a scored token comes later
    rows = [row[keep] for row, keep in zip(ids, needed, strict=True)]
    # With nothing to score the model still runs, on one token: other processes may be waiting for its gradient.
    forest = pack_forest(rows if scored.any() else [[0]])
    parents = forest.nodes[forest.offsets[scored.nonzero()[:, 0]] + positions[scored] - 1]
    keys, predictions = (parents * vocabulary + ids[scored]).unique(return_inverse=True)
    return Packed(forest, keys // vocabulary, keys % vocabulary, scored, predictions)


def _as_mask(name: str, mask: Tensor | None, ids: Tensor) -> Tensor:
    if mask is None:
        return torch.ones_like(ids, dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise UserError(f"{name} must be a tensor of input_ids' shape, {list(ids.shape)}, not {_describe(mask)}")
    mask = mask.cpu()
    if len(other := mask[(mask != 0) & (mask != 1)]):
        raise UserError(f"{name} must hold only 0 and 1, not {other[0].item()}")
    return mask.bool()


def _describe(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"

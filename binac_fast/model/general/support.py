"""Whether a transformers model gives the same numbers on a forest as on separate sequences."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from binac_fast.errors import UserError, first_line
from binac_fast.model.general.flat import FlatModel
from binac_fast.model.general.passes import Pass
from binac_kernels import Forest, pack_forest

TRUNK, BRANCH, TREES = 4, 3, 4  # each tree of the check has a trunk and two equal branches
POISONED = 1  # this tree's embeddings are NaN


@contextmanager
def examining(config: Any) -> Iterator[None]:
    """Turn the checks' findings, and the model's own errors, into a refusal."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # a model that does not fit fails in any way
        reason = error if isinstance(error, UserError) else f"it fails on a flat row of tokens ({first_line(error)})"
        raise refusal(config, reason) from error


def refusal(config: Any, reason: object) -> UserError:
    return UserError(f"this {config.model_type} model is not supported: {reason}")


@torch.no_grad()
def require_independent_branches(model: FlatModel, wrapped: nn.Module | None = None) -> None:
    """Raise a `UserError` unless a token's result depends on its ancestors and its position alone.

    In bf16, rounding can move a result further from transformers' than a fault does. So these checks compare the model
    with itself, on inputs for which a right model does the same arithmetic twice.
    """
    size, device = TRUNK + BRANCH, model.device
    tokens = model.some_tokens(TREES * size).view(TREES, size).tolist()
    rows = [row for row in tokens for _ in range(2)]
    labels = [[tree] * TRUNK + [TREES + twin] * BRANCH for tree in range(TREES) for twin in range(2)]
    forest, chain = pack_forest(rows, labels), pack_forest(rows[:1])
    paths = torch.stack([forest.path(index) for index in range(len(rows))]).view(TREES, 2, size).to(device)

    def run(forest: Forest, placed: bool = True) -> Tensor:
        check = _PathByPath(forest, device)
        model.run_whole(check, forest, wrapped, placed=placed)
        return check.hidden.to(check.dtype)

    def poison(embedding: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output.index_fill(-2, paths[POISONED].flatten().to(output.device), torch.nan)

    if not (given := run(chain)).isfinite().all():
        raise UserError("its output is not finite")
    limit = 1e-3 if given.dtype.itemsize >= 4 else 2e-2
    if _gap(given, run(chain, placed=False)) > limit:
        raise UserError("it does not count positions from 0")
    with model.lm.get_input_embeddings().register_forward_hook(poison):
        hidden = run(forest)
    clean = torch.stack([hidden[paths[tree].to(hidden.device)] for tree in range(TREES) if tree != POISONED])
    if not clean.isfinite().all():
        raise UserError("it mixes tokens outside attention, in a way that we cannot follow along a branch")
    if min(_gap(first[TRUNK:], second[TRUNK:]) for first, second in clean) > limit:
        raise UserError("it reads a token's place in the batch, and not only its position_ids")


def _gap(a: Tensor, b: Tensor) -> float:
    return float((a.float() - b.float()).norm() / a.float().norm().clamp(min=1e-30))


class _PathByPath(Pass):
    """Plain causal attention along each of a forest's sequences, which have one length. Equal ones round equally."""

    masked = True

    def __init__(self, forest: Forest, device: torch.device) -> None:
        self._paths = forest.nodes.view(len(forest.offsets) - 1, -1).to(device)

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        out, self.dtype = q.new_empty(*q.shape[:2], v.shape[2]), v.dtype  # which shows autocast too
        q, k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
        for path in self._paths.to(q.device):
            mixed = F.scaled_dot_product_attention(q[:, path], k[:, path], v[:, path], is_causal=True)
            out[path] = mixed.transpose(0, 1).to(out.dtype)
        return out

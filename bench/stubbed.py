"""The real trainer, stream and scheduler with a GPU's rounds, on a device that takes no time.

The decoder's passes and the head are left out, and their sizes noted. All that the host does around them still runs.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from bench.inputs import model_files
from bench.ours import Ours
from bench.workloads import CPU, Trees, tiny
from binac_fast.engine import learner
from binac_fast.engine.decode import ROUND, DecodeBatch
from binac_fast.model.packed import PackedDecoder
from binac_fast.problem import Messages


@dataclass
class Trace:
    passes: Counter[int] = field(default_factory=Counter)  # of decode, by the batch's padded rows
    tokens: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # of each prefill, score, update

    def clear(self) -> None:
        self.passes.clear()
        self.tokens.clear()


@contextmanager
def stubbed_binac(
    trees: Trees, prompts: Sequence[Messages], text: Sequence[int], tokenizer: Any = None, **settings: Any
) -> Iterator[tuple[Ours, Trace]]:
    """Replies are made of runs of the token ids in `text`. Without a tokenizer, token n is the word wn."""
    work, trace = tiny(CPU), Trace()
    if tokenizer is not None:
        work = replace(work, model=work.model | {"vocab_size": len(tokenizer)})
    with TemporaryDirectory() as folder, ExitStack() as stack:
        model = model_files(work, Path(folder), tokenizer)
        ours = Ours.binac(replace(work, trees=trees), model, prompts, kernels="torch", **settings)
        ours.engine.sampler.batches.use_graphs = True
        for stub in _stubs(trace, np.array(text)):
            stack.enter_context(patch.object(*stub))
        stack.callback(ours.assembly.close)
        yield ours, trace


def _stubs(trace: Trace, text: np.ndarray) -> list[tuple[Any, str, Any]]:
    rng, results = np.random.default_rng(0), DecodeBatch.results

    def capture(batch: DecodeBatch) -> None:
        rows = len(batch.table)

        def replay() -> None:
            trace.passes[rows] += 1

        batch._graph = SimpleNamespace(replay=replay)

    def sampled(batch: DecodeBatch) -> Any:
        starts = rng.integers(len(text) - ROUND, size=len(batch.table))
        batch.sampled.numpy()[:] = text[starts + np.arange(ROUND)[:, None]]
        return results(batch)

    def decoder(_: PackedDecoder, tokens: Tensor, *__: Any, keep: Tensor, store: Any = None, **___: Any) -> Tensor:
        trace.tokens["prefill" if store else "update" if torch.is_grad_enabled() else "score"].append(len(tokens))
        return torch.zeros(len(keep), 1, requires_grad=torch.is_grad_enabled())

    def loss(hidden: Tensor, *_: Any, **__: Any) -> SimpleNamespace:
        return SimpleNamespace(
            loss=hidden.sum(), **dict.fromkeys(["logp", "entropy", "kl", "clipped"], hidden.detach()[:, 0])
        )

    return [
        (DecodeBatch, "capture", capture),
        (DecodeBatch, "results", sampled),
        (DecodeBatch, "_some_row_ended", lambda _: False),
        (PackedDecoder, "__call__", decoder),
        (learner, "policy_loss", loss),
        (learner, "token_logprobs", lambda hidden, *_, **__: (hidden[:, 0], hidden[:, 0])),
    ]

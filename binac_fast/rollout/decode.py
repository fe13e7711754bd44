"""The decode step on buffers of a fixed shape. It never reads a value on the host, so a CUDA graph can hold it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from binac_fast.model.decoder import Decoder
from binac_fast.model.lora import Adapter
from binac_fast.rollout.cache import SCRATCH, PrefixCache
from binac_kernels import cpu
from binac_kernels.attention import decode_attention, plan_decode
from binac_kernels.head import sample_tokens

ROUND = 16  # decode steps between two looks from the host


class DecodeBatch:
    """Up to `rows` sequences of up to `width` tokens. A finished or unused row repeats its step and is ignored."""

    def __init__(
        self,
        decoder: Decoder,
        cache: PrefixCache,
        adapter: Adapter | None,
        temperature: float,
        stop_ids: Sequence[int],
        rows: int,
        width: int,
    ) -> None:
        self.decoder, self.cache, self.adapter, self.temperature = decoder, cache, adapter, temperature
        self._graph: torch.cuda.CUDAGraph | None = None
        with decoder.runtime.device:
            self._stop_ids = torch.tensor(stop_ids, dtype=torch.int64)
            self.table = torch.full((rows, width), SCRATCH, dtype=torch.int32)  # the slot of each position
            self.lengths = torch.ones(rows, dtype=torch.int32)  # counting the token about to be fed
            self.tokens = torch.zeros(rows, dtype=torch.int64)  # about to be fed
            self.left = torch.zeros(rows, dtype=torch.int64)  # tokens still allowed; 0 once finished
            self.count = torch.zeros(rows, 1, dtype=torch.int64)  # tokens sampled in this round
            self.uniform = torch.zeros(rows, ROUND)
            self.sampled = torch.zeros(rows, ROUND, dtype=torch.int64)
            self.logp = torch.zeros(rows, ROUND)
        self.plan: Any = None if decoder.runtime.native else tree_map(self._on_device, self._plan(*self._idle()))

    def load(
        self, slots: Sequence[np.ndarray], lengths: Sequence[int], tokens: Sequence[int], left: Sequence[int]
    ) -> None:
        table, padded_lengths = self._idle()
        for row, held in zip(table.numpy(), slots, strict=False):
            row[: len(held)] = held
        padded_lengths[: len(lengths)] = torch.tensor(lengths)
        self.table.copy_(table)
        self.lengths.copy_(padded_lengths)
        self.tokens.zero_()[: len(tokens)] = torch.tensor(tokens)
        self.left.zero_()[: len(left)] = torch.tensor(left)
        if self.plan is not None:
            tree_map(Tensor.copy_, self.plan, self._plan(table, padded_lengths))

    def run(self, uniform: np.ndarray, steps: int) -> list[tuple[list[int], list[float]]]:
        """One round, with a random number for each row and step. Returns each row's new tokens and log-probs."""
        rows = len(uniform)
        self.uniform[:rows] = torch.from_numpy(uniform)
        self.count.zero_()
        for _ in range(steps):
            if self._graph is None:
                self.step()
            else:
                self._graph.replay()
            if self.left.is_cpu and not self.left[:rows].all():  # a look is free here, and a smaller batch is faster
                break
        results = zip(self.count[:rows, 0].tolist(), self.sampled.tolist(), self.logp.tolist(), strict=False)
        return [(ids[:count], logp[:count]) for count, ids, logp in results]

    @torch.no_grad()
    def step(self) -> None:
        decoder, spec, runtime = self.decoder, self.decoder.spec, self.decoder.runtime
        positions = self.lengths.long() - 1
        slots = self.table.gather(1, positions[:, None])[:, 0].long()

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.cache.write(layer, slots, k, v)
            inputs = q, *self.cache.layers[layer], self.table, self.lengths
            scale, softcap, window = spec.attention_scale, spec.attention_softcap, spec.windows[layer]
            if runtime.native:
                return cpu.decode_attention(*inputs, scale=scale, softcap=softcap, window=window)
            return decode_attention(
                *inputs, self.plan, scale=scale, softcap=softcap, window=window, backend=runtime.backend
            )

        logits = decoder.logits(decoder(self.tokens, positions, attend, self.adapter))
        draw = logits, self.uniform.gather(1, self.count)[:, 0], self.temperature, spec.logit_softcap
        tokens, logp = cpu.sample(*draw) if runtime.native else sample_tokens(*draw, backend=runtime.backend)

        self.sampled.scatter_(1, self.count, tokens[:, None])
        self.logp.scatter_(1, self.count, logp[:, None])
        self.count += self.left[:, None] > 0
        self.left.sub_(1).clamp_(min=0).masked_fill_((tokens[:, None] == self._stop_ids).any(1), 0)
        going = self.left > 0
        self.tokens.copy_(torch.where(going, tokens, self.tokens))
        self.lengths += going

    def capture(self, pool: Any, stream: torch.cuda.Stream) -> None:
        """Record the step in a CUDA graph. Call before `load`, while every row is idle and writes only scratch."""
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.step()  # compiles the kernels and makes this stream's cuBLAS workspace: a capture allows neither
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):  # NCCL's watchdog may poll
            self.step()
        self._graph = graph

    def _idle(self) -> tuple[Tensor, Tensor]:
        return torch.full(self.table.shape, SCRATCH, dtype=torch.int32), torch.ones(len(self.table), dtype=torch.int32)

    def _plan(self, table: Tensor, lengths: Tensor) -> Any:
        return plan_decode(table, lengths, self.decoder.spec.heads // self.decoder.spec.kv_heads)

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.decoder.runtime.device)

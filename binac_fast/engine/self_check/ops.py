"""One op against torch in fp32, on the same random inputs, in every form in which a run calls it.

Only that op runs on the kernels under test, and nothing passes from one op to the next. So a fault names its op, and
rounding does not build up, which lets the limit be tight.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from binac_fast.engine.self_check.check import Check
from binac_fast.engine.self_check.inputs import Inputs, Workload
from binac_fast.model.backends.base import Projected
from binac_fast.model.bank import AdapterBank
from binac_fast.model.layer import AttentionLayer as Layer
from binac_fast.model.loading import RandomWeights
from binac_fast.model.lora import Adapter
from binac_fast.model.runtime import Runtime
from binac_kernels import policy_loss, token_logprobs, tree_attention
from binac_kernels.backend import Backend
from binac_kernels.head.layout import MAX_TILE_WIDTH

LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.03}  # of the relative error; bf16's rounding gives under 0.01
BLOCK_ROWS = 128  # the error is that of the worst block, so that a fault in one tile is not lost among the others
SAMPLED_ROWS = 36
LIKELY_TOKENS = 60
# The passes without gradients: whose adapter the rows take, and the dtype of the slots that their KV is stored in.
PASSES = {
    "scoring": ("one", None),
    "scoring by the base model": ("none", None),
    "prefill": ("one", torch.int64),
    "prefill by the base model": ("none", torch.int64),
    "mixed prefill": ("mixed", torch.int64),
    "decode": ("mixed", torch.int32),
}

Results = dict[str, Tensor]
Reader = Callable[[Projected, int, torch.dtype | None], Results]  # of a projection, its rows and the slots' dtype


def compare_op(op: str, variant: Backend, work: Workload, runtime: Runtime) -> Iterator[Check]:
    tested = runtime if variant == "auto" else replace(runtime, backend="torch", variants={op: variant})
    exact = replace(runtime, dtype=torch.float32, backend="torch", variants={})
    limit = LIMITS[torch.float32 if op == "sample" else runtime.dtype]  # logits are always fp32
    with torch.enable_grad():
        for ours, theirs in zip(*(getattr(_Cases(work, on), op)() for on in (tested, exact)), strict=True):
            errors = torch.stack([_error(ours[name].detach(), theirs[name].detach()) for name in theirs])
            yield from (Check(name, error, limit) for name, error in zip(theirs, errors.tolist(), strict=True))


def _error(ours: Tensor, exact: Tensor) -> Tensor:
    """Return the worst block's error, relative to that block's norm or to the mean block's if that is larger."""

    def by_block(values: Tensor) -> Tensor:
        squares = values.float().reshape(len(values), -1).square().sum(1)
        return F.pad(squares, (0, -len(squares) % BLOCK_ROWS)).view(-1, BLOCK_ROWS).sum(1)

    sizes = by_block(exact)
    return (by_block(ours.float() - exact) / sizes.maximum(sizes.mean())).amax().sqrt()


class _Cases(Inputs):
    """Each op has a method of its name, which yields the results of one call after another."""

    def linear(self) -> Iterator[Results]:
        """Check the projections in training only, since their own kernels are all in the backward pass."""
        for name, reader in self._readers().items():
            yield from self._trained(name, reader)

    def add_norm(self) -> Iterator[Results]:
        stream = self.random(self.work.rows, self.spec.hidden).requires_grad_(self.runtime.trains)
        first = {"norm": self.backend.add_norm(stream, None, self._layer.mlp_norms[0], None)[1]}
        yield _named("first layer", first | self._gradients(first, residual=stream))
        yield from self._every_pass("out")
        yield from self._trained("down", self._readers()["down"])

    def qkv(self) -> Iterator[Results]:
        return self._every_pass("qkv")

    def gate(self) -> Iterator[Results]:
        return self._every_pass("gate_up")

    def tree_attention(self) -> Iterator[Results]:
        spec, backend = self.spec, self.runtime.variant("tree_attention")
        for window in self.work.windows:
            for cached in (True, False):
                q, k, v, layout, pool = self.tree(cached)
                q, k, v = (x.requires_grad_(self.runtime.trains) for x in (q, k, v))
                out = tree_attention(
                    q, k, v, layout, context=pool,
                    scale=spec.attention_scale, softcap=spec.attention_softcap, window=window, backend=backend,
                )  # fmt: skip
                name = _attention(window) + (" after a cached context" if cached else "")
                yield _named(name, {"output": out} | self._gradients({"output": out}, queries=q, keys=k, values=v))

    def decode_attention(self) -> Iterator[Results]:
        for window in self.work.windows:
            yield {f"{_attention(window)} in decode": self.backend.decode_attention(*self.decode(), window)}

    def head(self) -> Iterator[Results]:
        """Check up to three tiles of the vocabulary. The last is as wide as the real model's last."""
        words = min(self.spec.vocabulary, 2 * MAX_TILE_WIDTH + self.spec.vocabulary % MAX_TILE_WIDTH)
        weight, backend = self._head_weight(words), self.runtime.variant("head")
        scaling = {"temperature": 0.8, "softcap": self.spec.logit_softcap}

        def arguments(rows: int, trains: bool) -> tuple[Tensor, Tensor, Tensor]:
            targets = torch.randint(words, (rows,), generator=self.generator, device=weight.device)
            return self.random(rows, self.spec.hidden).requires_grad_(trains), weight, targets

        for trains in {False, self.runtime.trains}:
            given = arguments(self.work.rows, trains)
            results = {"log-probs": token_logprobs(*given, **scaling, backend=backend)[0]}  # type: ignore[arg-type]
            yield _named("head" if trains else "head in scoring", results | self._gradients(results, input=given[0]))
        if self.runtime.trains:
            given, rewards = arguments(self.work.tokens, True), self.random(self.work.tokens).float()
            loss = policy_loss(*given, None, rewards, **scaling, backend=backend)  # type: ignore[arg-type]
            results = {"log-probs": loss.logp, "entropy": loss.entropy}
            yield _named("loss", results | self._gradients({"loss": loss.loss}, input=given[0]))

    def sample(self) -> Iterator[Results]:
        """Check the logits and the sampling. A few tokens hold nearly all the mass, so rounding changes no draw."""
        words, device = self.spec.vocabulary, self.runtime.device
        head = self.backend.head(self._head_weight(min(words, MAX_TILE_WIDTH)))
        yield {"logits": head(self.random(self.work.rows, self.spec.hidden))}
        logits = self.random(SAMPLED_ROWS, words).float() - 40
        likely = logits[:, :: max(words // LIKELY_TOKENS, 1)]
        likely.copy_(self.random(*likely.shape))
        uniform, row = torch.rand(SAMPLED_ROWS, generator=self.generator, device=device), torch.arange(SAMPLED_ROWS)
        temperatures, top_k, top_p = torch.stack([row % 4 / 2, row // 4 % 3 * 4, 1 - row // 12 * 0.3]).to(device)
        for name, limits in {"sampling": (), "sampling under top-k and top-p": (top_k, top_p)}.items():
            tokens, logp = self.backend.sample(logits, uniform, temperatures, *limits)
            yield _named(name, {"tokens": tokens.float(), "log-probs": logp})

    @cached_property
    def _layer(self) -> Layer:
        spec = replace(self.spec, windows=self.spec.windows[:1], ropes=self.spec.ropes[:1])
        layer, rank = Layer(0, RandomWeights(spec, self.runtime.device), self.backend), self.work.rank
        self._adapters = [Adapter(spec, self.runtime, rank, rank, seed) for seed in range(self.work.adapters)]
        for adapter in self._adapters:
            adapter.randomise(rank**-0.5)  # its term is about as large as the frozen one
        AdapterBank([layer.linears]).hold(self._adapters)  # adapter n gets index n
        return layer

    def _readers(self) -> dict[str, Reader]:
        """Return, by each projection's name, a function that runs the op that follows it."""
        spec, backend, layer = self.spec, self.backend, self._layer

        def qkv(projected: Projected, rows: int, dtype: torch.dtype | None) -> Results:
            turns, pool = 10 * self.random(rows, spec.head_size // 2).float(), backend.pool(rows)
            store = None if dtype is None else (*pool, torch.arange(rows, dtype=dtype, device=turns.device).flip(0))
            q, k, v = backend.qkv(projected, (turns.cos(), turns.sin()), layer.qk_norms, store)
            return {"q": q, "k": k, "v": v} | ({"stored k": pool[0], "stored v": pool[1]} if store else {})

        def out(projected: Projected, rows: int, _: object) -> Results:
            self._stream = self.random(rows, spec.hidden).requires_grad_(torch.is_grad_enabled())
            total, norm = backend.add_norm(self._stream, projected, *layer.attention_norms)
            return {"sum": total, "norm": norm}

        def down(projected: Projected, rows: int, _: object) -> Results:
            """Return the norm but not the residual sum, which nothing reads in the last layer either."""
            return {"norm": backend.add_norm(self.random(rows, spec.hidden), projected, *layer.mlp_norms)[1]}

        return {"qkv": qkv, "out": out, "gate_up": lambda y, *_: {"product": backend.gate(y)}, "down": down}

    def _indices(self) -> range:
        """Return the bank's indices to check: the last, or all if the rank is unaligned and each may compile anew."""
        return range(self.work.adapters)[::-1][: None if self.work.rank % 8 else 1]

    def _trained(self, name: str, reader: Reader) -> Iterator[Results]:
        packing, linear = self.spec.packings[name], self._layer.linears[name]
        for index in self._indices() if self.runtime.trains else ():
            rows = self.work.tokens if index == self._indices()[0] else self.work.rows
            x, lora = self.random(rows, packing.inputs).requires_grad_(), self._adapters[index].layers[0][name]
            results = reader(self.backend.project(linear, x, index), rows, None)
            results |= self._gradients(results, input=x, **({"residual": self._stream} if "sum" in results else {}))
            for module, (outputs, ranks) in zip(packing.outputs, lora.parts, strict=True):
                results |= {f"dA of {module}": lora.grad_a[ranks], f"dB of {module}": lora.grad_b[outputs]}
            yield _named(name, results)

    def _every_pass(self, name: str) -> Iterator[Results]:
        reader, rows = self._readers()[name], self.work.rows
        yield from self._trained(name, reader)
        mixed = torch.arange(rows, dtype=torch.int32, device=self.runtime.device) % (self.work.adapters + 1) - 1
        selections = {"one": self._indices(), "none": [None], "mixed": [mixed]}
        for label, (whose, dtype) in PASSES.items():
            for selection in selections[whose]:
                with torch.no_grad():
                    x = self.random(rows, self.spec.packings[name].inputs)
                    results = reader(self.backend.project(self._layer.linears[name], x, selection), rows, dtype)
                yield _named(f"{name} in {label}", results)

    def _gradients(self, outputs: Results, **inputs: Tensor) -> Results:
        """Return the gradients of the inputs that require one, for a random weighted sum of the outputs."""
        if not (inputs := {name: x for name, x in inputs.items() if x.requires_grad}):
            return {}
        upstream = [self.random(*y.shape).to(y.dtype) for y in outputs.values()]
        gradients = torch.autograd.grad(list(outputs.values()), list(inputs.values()), upstream)
        return {f"gradient of the {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}

    def _head_weight(self, words: int) -> Tensor:
        return self.random(words, self.spec.hidden) * 2.0 ** -round(math.log2(self.spec.hidden) / 2 - 1)


def _attention(window: int | None) -> str:
    return "attention" if window is None else "windowed attention"


def _named(call: str, results: Results) -> Results:
    return {f"{call}, {name}": tensor for name, tensor in results.items()}

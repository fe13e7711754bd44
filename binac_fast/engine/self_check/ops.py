"""Each op of a back end against torch in fp32, on the same random inputs, in the model's shapes and over several tiles.

Nothing passes from one op to the next, so rounding does not build up and the limit can be tight.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from binac_fast.engine.self_check.check import Check
from binac_fast.model.backends import choose_backend
from binac_fast.model.families import ModelSpec
from binac_fast.model.layer import Layer
from binac_fast.model.loading import RandomWeights
from binac_fast.model.lora import Adapter
from binac_fast.model.runtime import Runtime
from binac_fast.model.slots import AdapterSlots
from binac_kernels import pack_forest, policy_loss, tree_attention, tree_layout

TOKENS = 139  # two of the largest tiles, the second part full
CONTEXT, WINDOW = 70, 100
DECODE_ROWS = 11
LARGEST_VOCABULARY = 20_000  # three tiles
LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.03}  # of the relative error; bf16's rounding gives under 0.01

Results = dict[str, Tensor]


def compare_ops(spec: ModelSpec, runtime: Runtime, rank: int, slots: int) -> Iterator[Check]:
    windows = {window and min(window, WINDOW) for window in spec.windows}
    spec = replace(spec, windows=spec.windows[:1], ropes=spec.ropes[:1])
    fast, plain = (_Ops(spec, on, rank, slots) for on in (runtime, Runtime(runtime.device, torch.float32, "torch")))
    cases: list[Callable[[_Ops], Results]] = [_Ops.qkv, _Ops.out, _Ops.gate_up, _Ops.down, _Ops.head, _Ops.sample]
    cases += [lambda ops, window=window: ops.attention(window) for window in windows]
    for case in cases:
        with torch.enable_grad():
            ours, theirs = case(fast), case(plain)
        errors = [
            (ours[name].detach().float() - exact.detach()).norm() / exact.detach().norm()
            for name, exact in theirs.items()
        ]
        for name, error in zip(theirs, torch.stack(errors).tolist(), strict=True):
            yield Check(name, error, LIMITS[runtime.dtype])


class _Ops:
    """One random layer on one back end. Two of these draw the same numbers, which bf16 holds exactly."""

    def __init__(self, spec: ModelSpec, runtime: Runtime, rank: int, slots: int) -> None:
        self.spec, self.runtime, self.backend = spec, runtime, choose_backend(spec, runtime)
        self.layer = Layer(0, RandomWeights(spec, runtime.device), self.backend)
        self.generator = torch.Generator(runtime.device).manual_seed(0)
        self.adapters = [Adapter(spec, runtime, rank, rank, seed) for seed in range(slots)]
        for adapter in self.adapters:
            adapter.randomise(rank**-0.5)  # its term is about as large as the frozen one
        held = AdapterSlots([self.layer.linears])
        self.slot = held.hold(self.adapters)[-1]

    def qkv(self) -> Results:
        spec, store = self.spec, self.backend.pool(DECODE_ROWS)
        turns = 10 * self._random(TOKENS, spec.head_size // 2).detach().float()

        def op(projected: object, rows: int) -> Results:
            slots = torch.arange(rows, dtype=torch.int32, device=turns.device).flip(0)
            target = None if torch.is_grad_enabled() else (*store, slots)
            angles = turns[:rows].cos(), turns[:rows].sin()
            q, k, v = self.backend.qkv(projected, angles, self.layer.qk_norms, target)
            return {"q": q, "k": k, "v": v} if target is None else {"q": q, "stored k": store[0], "stored v": store[1]}

        return self._through("qkv", op)

    def out(self) -> Results:
        return self._add_norm("out", *self.layer.attention_norms)

    def down(self) -> Results:
        return self._add_norm("down", *self.layer.mlp_norms)

    def gate_up(self) -> Results:
        return self._through("gate_up", lambda projected, _: {"product": self.backend.gate(projected)})

    def attention(self, window: int | None) -> Results:
        """Three replies that part at different depths, after a context in the pool."""
        spec, device = self.spec, self.runtime.device
        trunk = list(range(CONTEXT + TOKENS))
        forest = pack_forest([trunk, trunk[: CONTEXT + 9] + [0] * 37, trunk[:CONTEXT] + [0] * 21])
        live, homes = forest.positions >= CONTEXT, torch.arange(len(forest))
        pool = self.backend.pool(len(forest))
        for held in pool:
            held.copy_(self._random(*held.shape).detach())
        q, k, v = (self._random(int(live.sum()), n, spec.head_size) for n in (spec.heads, spec.kv_heads, spec.kv_heads))
        out = tree_attention(
            q, k, v, tree_layout(forest, live, homes, device=device), context=pool, scale=spec.attention_scale,
            softcap=spec.attention_softcap, window=window, backend=self.runtime.backend,
        )  # fmt: skip
        out.backward(self._random(*out.shape).detach())

        table = torch.zeros(3, len(trunk), dtype=torch.int32)
        for index, row in enumerate(table):
            row[: len(forest.path(index))] = forest.path(index)
        lengths = forest.offsets.diff().int()
        indices = (index.to(device) for index in (table, lengths, self.backend.plan(table, lengths)))
        decoded = self.backend.decode_attention(q[:3].detach(), pool, *indices, window)  # type: ignore[call-arg, arg-type]
        results = {"output": out, "dQ": q.grad, "dK": k.grad, "dV": v.grad, "decode": decoded}
        return _named("attention" if window is None else "windowed attention", results)

    def head(self) -> Results:
        hidden, weight = self._head_inputs(TOKENS)
        targets = torch.randint(len(weight), (TOKENS,), generator=self.generator, device=weight.device)
        result = policy_loss(
            hidden, weight, targets, None, self._random(TOKENS).detach().float(),
            temperature=0.8, softcap=self.spec.logit_softcap, backend=self.runtime.backend,
        )  # fmt: skip
        result.loss.backward()
        return _named("head", {"log-probs": result.logp, "entropy": result.entropy, "gradient": hidden.grad})

    def sample(self) -> Results:
        """A few tokens of each row hold nearly all the mass, so that rounding does not change which is drawn."""
        hidden, weight = self._head_inputs(DECODE_ROWS)
        logits = self.backend.head(weight)(hidden.detach())
        peaked = torch.full_like(logits, -torch.inf)
        peaked[:, :: len(weight) // 7] = self._random(*peaked[:, :: len(weight) // 7].shape).detach().float()
        uniform = torch.rand(DECODE_ROWS, generator=self.generator, device=weight.device)
        temperatures = torch.arange(DECODE_ROWS, device=weight.device) % 3 / 2
        tokens, logp = self.backend.sample(peaked, uniform, temperatures)
        return _named("sampling", {"logits": logits, "tokens": tokens.float(), "log-probs": logp})

    def _head_inputs(self, rows: int) -> tuple[Tensor, Tensor]:
        size = self.spec.hidden
        weight = self._random(min(self.spec.vocabulary, LARGEST_VOCABULARY), size).detach()
        return self._random(rows, size), weight * 2.0 ** -round(math.log2(size) / 2 - 1)

    def _add_norm(self, name: str, weight: Tensor, update_weight: Tensor | None) -> Results:
        stream = self._random(TOKENS, self.spec.hidden)

        def op(projected: object, rows: int) -> Results:
            residual = stream if torch.is_grad_enabled() else stream.detach()[:rows]
            return dict(
                zip(("sum", "norm"), self.backend.add_norm(residual, projected, weight, update_weight), strict=True)
            )

        return self._through(name, op) | _named(name, {"gradient of the residual": stream.grad})

    def _through(self, name: str, op: Callable[[object, int], Results]) -> Results:
        """A projection and the op that reads it: as in an update, and as in a decode batch that mixes adapters."""
        linear, lora = self.layer.linears[name], self.adapters[-1].layers[0][name]
        x = self._random(TOKENS, self.spec.packings[name].inputs)
        results = op(self.backend.project(linear, x, self.slot), TOKENS)
        torch.autograd.backward(list(results.values()), [self._random(*y.shape).detach() for y in results.values()])
        gradients = {"gradient of the input": x.grad}
        for module, (rows, ranks) in zip(self.spec.packings[name].outputs, lora.parts, strict=True):
            gradients |= {f"dA of {module}": lora.grad_a[ranks], f"dB of {module}": lora.grad_b[rows]}
        with torch.no_grad():
            choice = torch.arange(DECODE_ROWS, dtype=torch.int32, device=x.device) % (len(self.adapters) + 1) - 1
            mixed = op(self.backend.project(linear, x.detach()[:DECODE_ROWS], choice), DECODE_ROWS)
        return _named(name, results | gradients) | _named(f"{name} in decode", mixed)

    def _random(self, *shape: int) -> Tensor:
        noise = torch.randn(shape, generator=self.generator, device=self.runtime.device)
        return noise.bfloat16().to(self.runtime.dtype).requires_grad_()


def _named(op: str, results: dict[str, Tensor | None] | Results) -> Results:
    return {f"{op}, {name}": tensor for name, tensor in results.items() if tensor is not None}

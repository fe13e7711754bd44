"""The method's own rollouts on an engine without weights, whose every reply is a placeholder."""

from collections.abc import Sequence
from dataclasses import dataclass

from binac_fast.engine.budgets import Budgets
from binac_fast.engine.interface import Engine
from binac_fast.engine.ranks import World
from binac_fast.engine.request import Request, Round, Sampler, Wait, no_wait
from binac_fast.engine.sums import Sums
from binac_fast.methods import method_class
from binac_fast.model.chat import ChatFormat, Context
from binac_fast.model.lora import Adapter
from binac_fast.model.runtime import Runtime
from binac_fast.problem import Messages, Problem
from binac_fast.rollout import RolloutContext, Stream
from binac_fast.rollout.context import Mode
from binac_fast.trainer.assembly import Assembly
from binac_fast.trainer.preparation import Prepared
from binac_fast.trainer.rollouts import Rollouts
from binac_fast.types import Completion, Tree, Update

LOGP = -1.0  # the log-prob of every token
BASE = "base model"


class _PlaceholderSampler(Sampler):
    """Answers each request with a text that names the adapter that was asked."""

    gap_limit, gap_advice = 0.0, ""

    def __init__(self, chat: ChatFormat, positions: int, names: dict[Adapter, str]) -> None:
        self._chat, self.positions, self._names = chat, positions, names
        self._waiting: list[Request] = []
        self.answered: list[Request] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def advance(self, before_capture: Wait = no_wait) -> Round:
        finished, self._waiting = self._waiting, []
        for request in finished:
            author = self._names[request.adapter] if request.adapter else BASE
            request.ids, request.stopped = list(self._chat.encode_reply(f"[{author}'s reply]")), True
            request.logp = [LOGP] * len(request.ids)
        self.answered += finished
        return Round(finished)

    def make_room(self, tokens: int) -> None:
        """There is no KV cache to make room in."""

    def retire(self, adapter: Adapter) -> None:
        """Nothing is held for an adapter."""

    def clear(self) -> None:
        self._waiting.clear()


class PlaceholderEngine(Engine):
    """An engine that needs only the model's config and tokenizer. No adapter changes its log-probs."""

    sampler: _PlaceholderSampler

    def __init__(self, prepared: Prepared) -> None:
        config, spec, runtime = prepared.config, prepared.model.spec, Runtime.on("cpu")
        self.chat, self.device, self.scope = prepared.chat, runtime.device, config.adapter_scope
        self.vocabulary, self.max_positions = spec.vocabulary, spec.max_positions
        self.adapters = {name: Adapter(spec, runtime, rank=1, alpha=1) for name in config.learning_rates()}
        self.references = {}
        names = {adapter: name for name, adapter in self.adapters.items()}
        self.sampler = _PlaceholderSampler(self.chat, spec.max_positions, names)

    @property
    def prefilled(self) -> int:
        return 0

    def score(self, replies: Sequence[Completion], adapter: Adapter | None) -> list[list[float]]:
        return [[LOGP] * len(reply.ids) for reply in replies]

    def backward(self, update: Update, sampled_by: Adapter | None = None) -> Sums:
        return Sums()  # constant log-probs have no gradient

    def clear_cache(self) -> None:
        """There is no KV cache to clear."""


@dataclass(frozen=True)
class StandIn(Assembly):
    """An assembly whose engine is the placeholder."""

    engine: PlaceholderEngine


def stand_in_assembly(prepared: Prepared) -> StandIn:
    config, task, engine = prepared.config, prepared.task, PlaceholderEngine(prepared)
    method = method_class(config.method, config.objects)(config, task, engine.chat.length)
    budgets, stream = Budgets(0, 0, 1), Stream(engine)
    return StandIn(config, World(), prepared.model, task, budgets, engine, stream, prepared.grading, method)


def prompts(assembly: StandIn, problem: Problem) -> dict[str, Context | Messages]:
    """Return the first context of each role and adapter: in the first step, in the last, and in evaluation.

    A critic on a server has messages in place of a context, since the server applies its own chat template.
    """
    steps = sorted({1, max(assembly.config.steps, 1)})
    turns = [turn for step in steps for turn in _turns(assembly, problem, "train", step)]
    turns += _turns(assembly, problem, "eval", 0) if assembly.task.test else []
    found: dict[str, Context | Messages] = {}
    for turn in turns:
        if turn.adapter or turn.logp is not None or turn.role == "teacher":  # no model reads the context of any other
            found.setdefault(f"{turn.role} ({turn.adapter or BASE})", turn.context)
        elif turn.role == "feedback" and assembly.grading.critic:
            found.setdefault("feedback (--critic-url)", turn.messages)
    logged = {turn.context for turn in turns}
    for request in assembly.engine.sampler.answered:
        if request.adapter is None and request.context not in logged:
            found.setdefault(f"judge ({BASE})", request.context)
    return found


def _turns(assembly: Assembly, problem: Problem, mode: Mode, step: int) -> list[Completion]:
    async def conclude(trees: Sequence[Tree], ctx: RolloutContext) -> list[Completion]:
        await (assembly.method.updates if ctx.training else assembly.method.evaluation)(trees, ctx)
        return [*trees[0].turns, *ctx.turns]

    return Rollouts(assembly, [problem], mode, step).conclude(conclude)

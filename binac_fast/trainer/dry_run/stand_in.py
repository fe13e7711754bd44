"""The method's own rollouts on an engine without a model, whose every reply is a placeholder."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

from binac_fast.engine.budgets import Budgets
from binac_fast.engine.engine import Engine
from binac_fast.engine.ranks import World
from binac_fast.engine.request import Request, Round
from binac_fast.methods import method_class
from binac_fast.model.chat import ChatFormat, Context
from binac_fast.model.runtime import Runtime
from binac_fast.problem import Problem
from binac_fast.rollout import RolloutContext, Stream
from binac_fast.rollout.context import Mode
from binac_fast.trainer.assembly import Assembly, Prepared
from binac_fast.trainer.rollouts import Rollouts
from binac_fast.types import Completion, Tree

LOGP = -1.0  # of every token
BASE = "base model"


@dataclass(frozen=True)
class _Adapter:
    name: str
    label: int


class _Sampler:
    def __init__(self, chat: ChatFormat, positions: int) -> None:
        self._chat, self.positions = chat, positions
        self._waiting: list[Request] = []
        self.answered: list[Request] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def advance(self) -> Round:
        finished, self._waiting = self._waiting, []
        for request in finished:
            author = cast(_Adapter, request.adapter).name if request.adapter else BASE
            request.ids, request.stopped = list(self._chat.encode_reply(f"[{author}'s reply]")), True
            request.logp = [LOGP] * len(request.ids)
        self.answered += finished
        return Round(finished)

    def clear(self) -> None:
        self._waiting.clear()


def stand_in_assembly(prepared: Prepared) -> Assembly:
    """Its engine has as much of an `Engine` as rollouts use."""

    def score(completions: Sequence[Completion], _: Any) -> list[list[float]]:
        return [[LOGP] * len(completion.ids) for completion in completions]

    config, model, chat, task = prepared.config, prepared.model, prepared.chat, prepared.task
    parts = SimpleNamespace(
        chat=chat,
        adapters={name: _Adapter(name, label) for label, name in enumerate(config.learning_rates(), 1)},
        decoder=SimpleNamespace(spec=model.spec, runtime=Runtime.on("cpu")),
        sampler=_Sampler(chat, model.spec.max_positions),
        learner=SimpleNamespace(score=score, prefilled=0),
        cache=SimpleNamespace(clear=lambda: None),
    )
    engine, method = cast(Engine, parts), method_class(config.method)(config, task, chat.length)
    return Assembly(config, World(), model, task, Budgets(0, 0, 1), engine, Stream(engine), prepared.grading, method)


def prompts(assembly: Assembly, problem: Problem) -> dict[str, Context]:
    """The first context of each role and adapter: in the first step, in the last, and in evaluation."""
    steps = sorted({1, max(assembly.config.steps, 1)})
    turns = [turn for step in steps for turn in _turns(assembly, problem, "train", step)]
    turns += _turns(assembly, problem, "eval", 0) if assembly.task.test else []
    requests = cast(_Sampler, assembly.engine.sampler).answered
    found: dict[str, Context] = {}
    for turn in turns:
        if turn.adapter or turn.logp is not None or turn.role == "teacher":  # no model reads the context of any other
            found.setdefault(f"{turn.role} ({turn.adapter or BASE})", turn.context)
    logged = {turn.context for turn in turns}
    for request in requests:
        if request.adapter is None and request.context not in logged:
            found.setdefault(f"judge ({BASE})", request.context)
    return found


def _turns(assembly: Assembly, problem: Problem, mode: Mode, step: int) -> list[Completion]:
    async def conclude(trees: Sequence[Tree], ctx: RolloutContext) -> list[Completion]:
        await (assembly.method.updates if ctx.training else assembly.method.evaluation)(trees, ctx)
        return [*trees[0].turns, *ctx.turns]

    return Rollouts(assembly, [problem], mode, step).conclude(conclude)

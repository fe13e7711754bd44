"""Our side: the product, assembled as `binac train` assembles it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from bench.inputs import random_reward, randomise
from bench.peers.models import flat
from bench.workloads import ALPHA, LR, MAX_GRAD_NORM, RANK, Workload
from binac_fast.engine.ranks import World
from binac_fast.engine.request import Request, run_all
from binac_fast.model.chat import Context
from binac_fast.problem import Messages, Problem
from binac_fast.runs.settings import make_config
from binac_fast.runs.state import Progress
from binac_fast.tasks import Task
from binac_fast.trainer.assembly import assemble
from binac_fast.trainer.lookahead import Lookahead
from binac_fast.trainer.optimizer import Optimizer
from binac_fast.trainer.step import run_step
from binac_fast.trainer.step_metrics import Step
from binac_fast.types import Completion, SamplingParams


class Ours:
    def __init__(self, work: Workload, model: str, task: Task, **settings: Any) -> None:
        common = {"lora_rank": RANK, "lora_alpha": ALPHA, "lr": LR, "max_grad_norm": MAX_GRAD_NORM}
        common |= {"max_staleness": 0, "draft_tokens": 0, "steps": 1 << 30}  # as the peers sample
        common["task"] = "numbers"  # whose defaults leave each method in its usual form
        config = make_config({"model": model, "device": work.device, "dtype": work.precision, **common, **settings})
        self.assembly = assemble(config, task, World(), {})
        self.engine, self.progress = self.assembly.engine, Progress()
        self.engine.chat.stop_ids = ()  # every reply runs to its limit
        self.optimizers = {
            name: Optimizer(randomise(adapter, name), LR, config, World())
            for name, adapter in self.engine.adapters.items()
        }
        self._ahead = Lookahead(self.assembly)

    @classmethod
    def grpo(
        cls,
        work: Workload,
        model: str,
        prompts: Sequence[Messages],
        reward: Callable[..., Any] = random_reward,
        **settings: Any,
    ) -> "Ours":
        sizes, task = work.rollouts, Task([Problem(messages) for messages in prompts], [], reward)
        settings |= {"problems": sizes.problems, "group_size": sizes.group, "max_new_tokens": sizes.reply}
        return cls(work, model, task, method="grpo", adapter_scope="all", temperature=1.0, **settings)

    @classmethod
    def binac(
        cls,
        work: Workload,
        model: str,
        prompts: Sequence[Messages],
        reward: Callable[..., Any] | None = None,
        **settings: Any,
    ) -> "Ours":
        """By default no two replies have the same reward, so every revision is scored and every reply trained on."""
        sizes, task = work.trees, Task([Problem(messages) for messages in prompts], [], reward or random_reward)
        limits = {"max_new_tokens": max(sizes.attempt, sizes.revision), "max_feedback_tokens": sizes.feedback}
        return cls(work, model, task, method="binac", problems=sizes.count, **limits | settings)

    def step(self, before_update: Callable[[], None] | None = None) -> Step:
        """Without staleness, it begins by emptying the KV cache."""
        return run_step(self.assembly, self.optimizers, self._ahead, self.progress, before_update)

    def sample(
        self, contexts: Sequence[Context], adapter: str | None, tokens: int, temperature: float = 1.0
    ) -> list[Completion]:
        """A reply to each context, without its text."""
        acting, params = self.engine.adapters.get(adapter), SamplingParams(tokens, temperature)
        requests = [Request(context, acting, params, [number]) for number, context in enumerate(contexts)]
        return [
            Completion([], r.context, r.ids, "", adapter, logp=r.logp) for r in run_all(self.engine.sampler, requests)
        ]

    def score(self, replies: Sequence[Completion], adapter: str | None) -> list[list[float]]:
        return self.engine.score(replies, self.engine.adapters.get(adapter))

    def gradient(self, name: str) -> Tensor:
        """Of the adapter's last update, in the order of PEFT's sorted names."""
        tensors = self.engine.adapters[name].tensors(grad=True)
        return flat([tensors[key] for key in sorted(tensors)])

"""Our side: the product, assembled as `binac train` assembles it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from bench.inputs import random_reward, randomise
from bench.peers.models import flat
from bench.workloads import ALPHA, LR, MAX_GRAD_NORM, RANK, Workload
from binac_fast.engine.ranks import World
from binac_fast.problem import Messages, Problem
from binac_fast.runs.checkpoint import Progress
from binac_fast.runs.settings import make_config
from binac_fast.tasks import Task
from binac_fast.trainer.assembly import assemble
from binac_fast.trainer.optimizer import Optimizer
from binac_fast.trainer.step import Step, run_step


class Ours:
    def __init__(self, work: Workload, model: str, task: Task, **settings: Any) -> None:
        common = {"lora_rank": RANK, "lora_alpha": ALPHA, "lr": LR, "max_grad_norm": MAX_GRAD_NORM}
        config = make_config({"model": model, "device": work.device, "dtype": work.precision, **common, **settings})
        self.assembly = assemble(config, task, World(), {})
        self.engine, self.progress = self.assembly.engine, Progress()
        self.engine.chat.stop_ids = ()  # every reply runs to its limit
        self.optimizers = {
            name: Optimizer(randomise(adapter, name), LR, config, World())
            for name, adapter in self.engine.adapters.items()
        }

    @classmethod
    def grpo(
        cls, work: Workload, model: str, prompts: Sequence[Messages], reward: Callable[..., Any] = random_reward
    ) -> "Ours":
        sizes, task = work.rollouts, Task([Problem(messages) for messages in prompts], [], reward)
        settings = {"problems": sizes.problems, "group_size": sizes.group, "max_new_tokens": sizes.reply}
        return cls(work, model, task, method="grpo", adapter_scope="all", temperature=1.0, **settings)

    def step(self) -> Step:
        """It begins by emptying the KV cache."""
        return run_step(self.assembly, self.optimizers, self.progress)

    def gradient(self, name: str) -> Tensor:
        """Of the adapter's last update, in the order of PEFT's sorted names."""
        tensors = self.engine.adapters[name].tensors(grad=True)
        return flat([tensors[key] for key in sorted(tensors)])

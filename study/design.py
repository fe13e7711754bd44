"""What is run: every arm on every task, for several seeds. Nothing in it depends on a result."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from binac_fast.config import flag, short_name
from binac_fast.errors import UserError
from binac_fast.runs.settings import make_config, settings_class
from binac_fast.runs.stored import storable
from binac_fast.trainer.assembly import read_task

Settings = dict[str, Any]

SIZES: dict[str, Settings] = {
    "cpu": {"token_budget": 12_000, "eval_size": 200, "lr": 3e-4, "adapter_scope": "reply"},
    "cuda": {"token_budget": 4_000_000, "eval_size": 500, "lr": 5e-5, "adapter_scope": "reply"},
}
# A task with dense reward and no checker's message, and one with such a message.
TASKS = {"cpu": ("largest", "commands"), "cuda": ("math", "mbpp")}
GRPO = "GRPO, dynamic sampling"
SPARING: Settings = {
    **{"method": "binac", "problems": 6, "group_size": 4, "feedbacks": 2, "revisions": 1, "critic": "learned"},
    **{"critique_on": "unsolved", "max_critiqued": 1, "critique_share": 0.02},
    **{"revision_context": "problem", "distill_weight": 1.0},
}
ARMS: dict[str, Settings] = {
    GRPO: {"method": "grpo", "problems": 4, "group_size": 4, "dynamic_sampling": True, "max_oversampling": 4},
    "Bi-NAC, paper": {
        **{"method": "binac", "problems": 4, "group_size": 2, "feedbacks": 2, "revisions": 2, "critic": "learned"},
        **{"critique_on": "all", "revision_context": "attempt", "distill_weight": 0.0},
    },
    "Bi-NAC, unsolved": SPARING,
    "Bi-NAC, raw message": SPARING | {"critic": "diagnostics"},
    "SDPO": {"method": "sdpo", "problems": 12, "group_size": 4},
}
SET_BY_THE_STUDY = {
    *(name for arm in ARMS.values() for name in arm),
    *("seed", "steps", "epochs", "actor", "patience", "resume", "lr_schedule", "warmup_ratio", "rollout_server"),
    *("eval_split", "eval_every", "eval_every_tokens", "eval_controls"),
}
# A stored run does not bring these to its evaluation, and they may change when the study is continued.
OF_THE_MACHINE = ("kernels", "cache_tokens", "micro_batch_tokens", "decode_rows", "unsafe_code")


@dataclass(frozen=True)
class Leg:
    """A run is trained up to a budget, and then evaluated."""

    token_budget: int
    evaluation: Settings


@dataclass(frozen=True)
class Trial:
    name: str  # its folder's
    settings: Settings  # of binac_fast.train
    legs: tuple[Leg, ...]


@dataclass(frozen=True)
class Design:
    tasks: dict[str, Settings]  # what the runs on a task share: the model, the data and the sizes
    seeds: int  # for each arm
    device: str

    @classmethod
    def given(cls, settings: Mapping[str, Any], seeds: int) -> "Design":
        if fixed := sorted(settings.keys() & SET_BY_THE_STUDY):
            raise UserError(f"the study sets {flag(fixed[0])} itself")
        if seeds < 2:
            raise UserError("--seeds must be at least 2: one run has no spread")
        config = make_config(settings)  # Bi-NAC's, so a setting of GRPO's alone is refused
        names = [config.task] if settings.keys() & {"task", "data", "eval_data", "env"} else TASKS[config.device]
        tasks = {short_name(name): _checked(SIZES[config.device] | {"task": name} | dict(settings)) for name in names}
        return cls(tasks, seeds, config.device)

    @property
    def identity(self) -> Settings:
        """What must stay the same for results to share a table."""
        each = [{k: v for k, v in task.items() if k not in OF_THE_MACHINE} for task in self.tasks.values()]
        return {name: " and ".join(dict.fromkeys(str(task[name]) for task in each)) for name in each[0]} | {
            "seeds": self.seeds
        }

    @property
    def time(self) -> str:
        """The log's name for it. Runs that share a CPU hold each other up, which processor time leaves out."""
        return "processor_time" if self.device == "cpu" else "train_time"

    def trials(self) -> list[Trial]:
        """Seed after seed, so that a slow hour of the machine falls on all arms alike."""
        runs = [self.arm(task, arm, seed) for seed in self.arm_seeds for task in self.tasks for arm in ARMS]
        return [*map(self.untrained, self.tasks), *runs]

    @property
    def arm_seeds(self) -> range:
        """Seed 0 is left for pilot runs."""
        return range(1, 1 + self.seeds)

    def arm(self, task: str, arm: str, seed: int) -> Trial:
        """It is evaluated after half of its tokens, and at its end. Only the critics that learn get the controls."""
        budget, test = self.tasks[task]["token_budget"], self._evaluation(task)
        controls = {"eval_controls": True} if ARMS[arm].get("critic") == "learned" else {}
        legs = Leg(max(1, budget // 2), test), Leg(budget, test | controls)
        return Trial(_folder(task, arm, "seed", seed), self._settings(task, arm) | {"seed": seed}, legs)

    def untrained(self, task: str) -> Trial:
        settings = self._settings(task, "Bi-NAC, paper") | {"steps": 0}
        return Trial(_folder(task, "untrained"), settings, (Leg(1, self._evaluation(task)),))

    def _settings(self, task: str, arm: str) -> Settings:
        common = self.tasks[task]
        fields = settings_class(ARMS[arm]["method"], common["task"]).model_fields
        # A step generates at least one token, so only the budget ends a run, also one that has stopped learning.
        limits = dict.fromkeys(("steps", "patience"), common["token_budget"])
        return {name: value for name, value in common.items() if name in fields} | ARMS[arm] | limits | {"eval_size": 0}

    def _evaluation(self, task: str) -> Settings:
        common = self.tasks[task]
        return {name: common[name] for name in ("eval_size", "device", *OF_THE_MACHINE) if name in common}


def _checked(settings: Settings) -> Settings:
    config = make_config(settings)
    problems = read_task(config, training=True)
    if len(problems.test) < 2:
        raise UserError("the study needs at least 2 test problems: one control gives a problem another's feedback")
    checked = config.model_dump(mode="json") | storable(config) | {"eval_size": len(problems.test)}
    return {name: checked[name] for name in ("model", "device", "dtype", *settings)}


def _folder(*parts: object) -> str:
    return "-".join(" ".join(map(str, parts)).lower().replace(",", "").replace(":", " ").split())

"""What is run: a tuning grid for each method, the arms, and the arms that are repeated on fresh seeds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from binac_fast.config import flag
from binac_fast.errors import UserError
from binac_fast.methods import method_class
from binac_fast.runs.settings import make_config
from binac_fast.runs.stored import storable
from binac_fast.trainer.assembly import read_task

Settings = dict[str, Any]

SIZES: dict[str, Settings] = {
    "cpu": {"token_budget": 12_000, "eval_size": 300, "lr": 3e-4},
    "cuda": {"token_budget": 4_000_000, "eval_size": 500, "lr": 5e-5},
}
TASKS = {"cpu": "largest", "cuda": "math"}
REPLIES_A_STEP = 64  # with the feedbacks, so that every shape takes about as many optimiser steps
CURVE_POINTS = 3  # after the start
RATE_FACTORS = (1 / 3, 1, 3)
# The first shape of each method, at the factor 1, is its untuned setting.
SHAPES: dict[str, dict[str, Settings]] = {
    "grpo": {f"group of {size}": {"group_size": size} for size in (8, 4, 16)},
    "binac": {
        f"{i}×{j}×{k}": {"group_size": i, "feedbacks": j, "revisions": k}
        for i, j, k in ((2, 2, 2), (4, 2, 1), (8, 2, 1))
    },
}
METHODS: dict[str, Settings] = {
    "grpo": {"adapter_scope": "all"},
    "binac": {"adapter_scope": "reply", "critic": "learned", "utility": "influence", "utility_weight": 0.1},
}
GRPO, BINAC, TUNED_TREE = "GRPO", "Bi-NAC", "Bi-NAC, tuned tree"
ARMS: dict[str, tuple[str, Settings]] = {
    GRPO: ("grpo", {}),
    "GRPO, scope reply": ("grpo", {"adapter_scope": "reply"}),
    BINAC: ("binac", {}),
    TUNED_TREE: ("binac", {}),
    "Bi-NAC, frozen critic": ("binac", {"critic": "frozen"}),
    "Bi-NAC, λ = 0": ("binac", {"utility_weight": 0.0}),
    "Bi-NAC, λ = 1": ("binac", {"utility_weight": 1.0}),
    "Bi-NAC, gain": ("binac", {"utility": "gain"}),
    "Bi-NAC, scope all": ("binac", {"adapter_scope": "all"}),
}
SET_BY_THE_STUDY = {
    *METHODS["binac"],
    *("method", "seed", "steps", "problems", "group_size", "feedbacks", "revisions", "actor", "patience", "resume"),
    *("eval_split", "eval_every", "eval_every_tokens", "eval_controls", "lr_schedule", "rollout_server"),
}
# A stored run does not bring these to its evaluation, and they may change when the study is continued.
OF_THE_MACHINE = ("kernels", "cache_tokens", "micro_batch_tokens", "decode_rows", "unsafe_code")


@dataclass(frozen=True)
class Choice:
    """A point of a method's tuning grid."""

    method: str
    shape: str
    lr: float

    def __str__(self) -> str:
        return f"{self.shape}, lr {self.lr:.2g}"


@dataclass(frozen=True)
class Trial:
    name: str  # its folder's
    settings: Settings  # of binac_fast.train
    final: Settings | None  # of the evaluation that follows, if any


@dataclass(frozen=True)
class Design:
    common: Settings  # what all runs share: the model, the task and the sizes
    seeds: int  # for each arm
    validation: int  # problems set aside in tuning

    @classmethod
    def given(cls, settings: Mapping[str, Any], seeds: int) -> "Design":
        if fixed := sorted(settings.keys() & SET_BY_THE_STUDY):
            raise UserError(f"the study sets {flag(fixed[0])} itself")
        if seeds < 2:
            raise UserError("--seeds must be at least 2: one run has no spread")
        config = make_config(settings)  # Bi-NAC's, so a setting of GRPO's alone is refused
        task = {} if settings.keys() & {"data", "eval_data", "env"} else {"task": TASKS[config.device]}
        common = SIZES[config.device] | task | dict(settings)
        config = make_config(common)
        problems = read_task(config, training=True)
        if len(problems.test) < 2:
            raise UserError("the study needs at least 2 test problems: one control gives a problem another's feedback")
        checked = config.model_dump(mode="json") | storable(config) | {"eval_size": len(problems.test)}
        validation = max(1, min(len(problems.test) * 2 // 3, len(problems.train) // 10))
        return cls({name: checked[name] for name in ("model", "task", "device", *common)}, seeds, validation)

    @property
    def identity(self) -> Settings:
        """What must stay the same for results to share a table."""
        return {name: value for name, value in self.common.items() if name not in OF_THE_MACHINE} | {
            "seeds": self.seeds
        }

    @property
    def rates(self) -> list[float]:
        return [self.common["lr"] * factor for factor in RATE_FACTORS]

    @property
    def time(self) -> str:
        """The log's name for it. Runs that share a CPU hold each other up, which processor time leaves out."""
        return "processor_time" if self.common["device"] == "cpu" else "train_time"

    def grid(self, method: str) -> list[Choice]:
        return [Choice(method, shape, rate) for shape in SHAPES[method] for rate in self.rates]

    def untuned(self, method: str) -> Choice:
        return Choice(method, next(iter(SHAPES[method])), self.common["lr"])

    @property
    def arm_seeds(self) -> range:
        """Tuning has seed 0."""
        return range(1, 1 + self.seeds)

    @property
    def fresh_seeds(self) -> range:
        return range(1 + self.seeds, 1 + 2 * self.seeds)

    def tuning(self, choice: Choice) -> Trial:
        """It sees validation problems only."""
        validation = {"eval_split": "validation", "eval_size": self.validation}
        return Trial(_folder("tuning", choice.method, choice), self._settings(choice, 0) | validation, None)

    def arm(self, name: str, choice: Choice, seed: int) -> Trial:
        """Its curve is on a third of the test problems, and its last adapters are evaluated on them all."""
        curve = {
            "eval_size": max(2, self.common["eval_size"] // 3),
            "eval_every_tokens": max(1, self.common["token_budget"] // CURVE_POINTS),
        }
        settings = self._settings(choice, seed) | ARMS[name][1] | curve
        return Trial(_folder(name, choice, "seed", seed), settings, self._final(choice.method))

    def untrained(self) -> Trial:
        settings = self._settings(self.untuned("binac"), 0) | {"steps": 0, "eval_size": 0}
        return Trial("untrained", settings, self._final("binac"))

    def _settings(self, choice: Choice, seed: int) -> Settings:
        shape, fields = SHAPES[choice.method][choice.shape], method_class(choice.method).Config.model_fields
        replies = shape["group_size"] * (1 + shape.get("feedbacks", 0) * (1 + shape.get("revisions", 0)))
        # A step generates at least one token, so only the budget ends a run, also one that has stopped learning.
        limits = dict.fromkeys(("steps", "patience"), self.common["token_budget"])
        own = {"method": choice.method, "lr": choice.lr, "seed": seed, "problems": round(REPLIES_A_STEP / replies)}
        shared = {name: value for name, value in self.common.items() if name in fields}
        return shared | METHODS[choice.method] | shape | limits | own

    def _final(self, method: str) -> Settings:
        repeated = {name: self.common[name] for name in ("eval_size", "device", *OF_THE_MACHINE) if name in self.common}
        return repeated | ({"eval_controls": True} if method == "binac" else {})


def _folder(*parts: object) -> str:
    words = " ".join(map(str, parts)).lower().replace("λ =", "lambda").replace("×", "x").replace(",", "")
    return "-".join(words.split())

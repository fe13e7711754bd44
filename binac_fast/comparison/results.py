"""A finished run's accuracies, and what they were after a given number of tokens or seconds."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from binac_fast.config import Config
from binac_fast.errors import UserError
from binac_fast.problem import Messages
from binac_fast.runs.folder import logged_samples
from binac_fast.runs.records import Line
from binac_fast.runs.report.figures import Logs, finite
from binac_fast.runs.state import checkpoints, read_progress, read_state

TOKENS, ENDPOINT_TOKENS = "generated_tokens", "critic_endpoint_tokens"
CLOCKS = {"wall": "train_time", "processor": "processor_time"}
COSTS = (TOKENS, ENDPOINT_TOKENS, *CLOCKS.values())
SCORES = ("attempt_accuracy", "accuracy", "no_feedback_accuracy", "swapped_feedback_accuracy")
# These settings say how a run is computed and saved. Runs that differ only in them belong to one arm.
INCIDENTAL = {
    *("save_every", "keep_checkpoints", "report_to", "judge_timeout", "judge_retries", "judge_concurrency"),
    *("decoder", "kernels", "cache_tokens", "micro_batch_tokens", "decode_rows", "draft_tokens"),
}


@dataclass(frozen=True)
class Reading:
    """A run's scores and costs at one point of its training, under the logs' names."""

    values: dict[str, float]
    kind: Literal["measured", "interpolated", "held"] = "measured"
    gap: float = 0.0  # the cost between the two evaluations that an interpolation joins


@dataclass(frozen=True)
class Result:
    logs: Logs
    problems: str  # a hash of the training and evaluation problems
    stalled: bool  # it ended under --patience, so no further step would have changed it
    steps: list[Line]  # the costs after each step, from step 0 on
    evaluations: list[Line]  # the costs and scores at each step that has a score

    @classmethod
    def read(cls, folder: Path) -> "Result":
        """Read a run, which must have reached its end and have a score there."""
        logs = Logs.read(folder)
        if not (saved := checkpoints(folder)):
            raise UserError(f"{folder} holds no checkpoint, so nothing shows that the run reached its end")
        progress, _ = read_progress(saved[max(saved)])
        if not logs.settings.get("eval_size"):
            raise UserError(f"{folder} was trained with --eval-size 0, so it has no score to compare")
        if not is_finished(folder):
            raise UserError(f"{folder} stopped at step {progress.step}, before its end; `--resume` finishes it")
        steps = _costs(logs, progress.step)
        lines = {line["step"]: line for line in logs.evaluations if line["step"] > progress.data_changed_at}
        _require_score(folder, lines.get(progress.step, {}))
        evaluations = [
            step | _scores(line) for step in steps if finite((line := lines.get(step["step"], {})).get("accuracy"))
        ]
        stalled = progress.idle_steps >= logs.settings["patience"]
        return cls(logs, read_state(saved[max(saved)])["data"], stalled, steps, evaluations)

    @property
    def seed(self) -> int:
        return self.logs.settings["seed"]

    @property
    def revises(self) -> bool:
        return "attempt_accuracy" in self.logs.evaluations[-1]

    @cached_property
    def questions(self) -> frozenset[str]:
        """The questions of the last evaluation, read from its transcripts."""
        wanted = ("eval", self.steps[-1]["step"], None)
        samples = logged_samples(self.logs.folder)
        return frozenset(question(s["messages"]) for s in samples if (s["split"], s["step"], s["parent"]) == wanted)

    def reach(self, cost: str) -> float:
        """Return how far the run got. The tokens by which its last step passed --token-budget do not count."""
        if cost not in self.steps[-1]:
            raise UserError(f"{self.logs.folder} does not log {cost} for every step")
        budget = self.logs.settings.get("token_budget") if cost == TOKENS else None
        return min(self.steps[-1][cost], budget) if budget else self.steps[-1][cost]

    def at(self, cost: str, amount: float) -> Reading:
        """Return the evaluation after the step in which the run reached `amount`, or interpolate if it has none."""
        step = next((line["step"] for line in self.steps if line[cost] >= amount), None)
        if step is None:
            assert self.stalled, "only a stalled run's scores are known past its end"
            return Reading(self.evaluations[-1], "held")
        after = next(line for line in self.evaluations if line["step"] >= step)
        if after["step"] == step:
            return Reading(after)
        before = next((line for line in reversed(self.evaluations) if line["step"] < step), None)
        if before is None:
            raise UserError(f"{self.logs.folder} has no score from before step {step}, where the arms are compared")
        gap = after[cost] - before[cost]
        share = (amount - before[cost]) / gap
        values = {name: before[name] + share * (after[name] - before[name]) for name in before if name in after}
        return Reading(values, "interpolated", gap)


def is_finished(folder: Path) -> bool:
    """Return whether the folder holds a run that reached its steps, budget or patience, and was then evaluated."""
    if not (saved := checkpoints(folder)):
        return False
    progress, settings = read_progress(saved[max(saved)])
    return progress.evaluated == progress.step and progress.is_over(Config.model_construct(**settings))


def question(messages: Messages) -> str:
    """Return a problem's last user turn. Arms may put different instructions and worked examples before it."""
    return next((turn["content"] for turn in reversed(messages) if turn["role"] == "user"), "")


def _costs(logs: Logs, last_step: int) -> list[Line]:
    if [line["step"] for line in logs.metrics] != list(range(1, last_step + 1)):
        raise UserError(f"{logs.folder / 'metrics.jsonl'} does not hold exactly the run's {last_step} steps")
    names = [name for name in COSTS if all(finite(line.get(name)) for line in logs.metrics)]
    if not any(line.get(ENDPOINT_TOKENS) for line in logs.metrics):
        names = [name for name in names if name != ENDPOINT_TOKENS]
    start = dict.fromkeys(("step", *names), 0)
    return [start, *({name: line[name] for name in start} for line in logs.metrics)]


def _scores(line: Line) -> dict[str, Any]:
    """A method that does not revise has one answer, which is both its attempt and its last answer."""
    scores = {"attempt_accuracy": line["accuracy"]} | line
    return {name: scores[name] for name in SCORES if finite(scores.get(name))}


def _require_score(folder: Path, last: Line) -> None:
    if "accuracy" not in last and finite(last.get("reward")):
        advice = "give --accuracy-reward or --accuracy-threshold, and another --out"
        raise UserError(f"a comparison needs accuracies, and the rewards of {folder} give none; {advice}")
    if not finite(last.get("accuracy")) or not finite(last.get("attempt_accuracy", 0)):
        raise UserError(f"the last evaluation of {folder} gave no score, so the run is no result")

"""Rewards and diagnostics for a method: the task's, the user's own, and the judge's."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from binac_fast.config import Config
from binac_fast.types import Reply, Sample
from binac_fast.problem import Grade, Messages, Problem
from binac_fast.rewards import Complete, Endpoint, Grader, Judge, Score, code_reward, load_reward, require_sandbox
from binac_fast.rewards.score import Failure, Results, encodable, errors_of
from binac_fast.tasks import Task, ifeval


class Assessor:
    """`base_model` completes conversations with the frozen base, for when no endpoint is given."""

    def __init__(self, config: Config, task: Task, base_model: Complete) -> None:
        self.config, self.task, self._base_model = config, task, base_model
        self.judge = Judge(self.complete)
        functions = [_function(name, self.judge, config.unsafe_code) for name in config.reward] or [task.reward]
        names = _names(config.reward)
        self.grader = Grader(functions, config.reward_weights, names, _chosen(config, names))
        self._diagnose = task.diagnose or (ifeval.diagnose if "ifeval_reward" in config.reward else None)
        self._endpoint = _connect(config)
        self.begin(0)

    @property
    def has_accuracy(self) -> bool:
        return bool(self.grader.accuracy)

    @property
    def accuracy_note(self) -> str:
        """For the user, where there are several reward functions."""
        names = self.grader.names
        if not self.has_accuracy:
            return f"No accuracy is reported: --accuracy-reward names which of {', '.join(names)} it follows."
        return f"Accuracy follows {' and '.join(self.grader.accuracy)}." if len(names) > 1 else ""

    def begin(self, steps_done: int) -> None:
        self.grader.state.global_step, self.grader.state.max_steps = steps_done, self.config.steps
        self.seconds = 0.0
        self.errors: Counter[str] = Counter()  # by reason
        self.metrics: dict[str, list[float]] = {}  # what reward functions gave to `log_metric`
        self.outage = ""  # why the judge is of no more use. It is not raised here, as all ranks must stop together

    def complete(self, conversations: list[Messages]) -> list[str | None]:
        """The judge's model."""
        if self._endpoint is None:
            return self._base_model(conversations)
        if self.outage:
            return Results([Failure(self.outage)] * len(conversations))
        replies = self._endpoint(conversations)
        self.outage = self._endpoint.outage(replies)
        return replies

    def grade(self, problems: Sequence[Problem], replies: Sequence[Reply]) -> list[Grade]:
        start = time.perf_counter()
        grades = self.grader(problems, [reply.full_text for reply in replies], [reply.ids for reply in replies])
        self.errors.update(grade.error for grade in grades if grade.error)
        for name, values in self.grader.metrics.items():
            self.metrics.setdefault(name, []).extend(values)
        self.seconds += time.perf_counter() - start
        return grades

    def diagnose(
        self, problems: Sequence[Problem], answers: Sequence[Sample], *, training: bool, verdicts: bool = False
    ) -> list[list[str]]:
        """The distinct notes on each answer. `verdicts` is for a method that needs no feedback at test time."""
        start, when = time.perf_counter(), self.config.reward_feedback
        texts, grades = [answer.reply.full_text for answer in answers], [a.grade or Grade(None) for a in answers]
        sources: list[Sequence[str | None]] = [[""] * len(answers)]
        if self._diagnose and answers:
            sources.append(self._diagnose(problems, texts))
        if verdicts and when != "never":
            sources.append([grade.verdict for grade in grades])
        if when == "always" or (training and when == "train"):
            sources.append([grade.feedback for grade in grades])
        if self.config.judge_critiques:
            sources.append(self.judge.critique([problem.prompt for problem in problems], texts))
        for source in sources:
            self.errors.update(errors_of(source).values())
        self.seconds += time.perf_counter() - start
        return [list(dict.fromkeys(map(encodable, filter(None, notes)))) for notes in zip(*sources, strict=True)]


def _connect(config: Config) -> Endpoint | None:
    if config.judge_url is None or config.judge_model is None:
        return None
    endpoint = Endpoint(
        config.judge_url,
        config.judge_model,
        timeout=config.judge_timeout,
        retries=config.judge_retries,
        concurrency=config.judge_concurrency,
        max_tokens=config.judge_max_tokens,
    )
    endpoint.check()
    return endpoint


def _names(rewards: Sequence[str]) -> list[str]:
    """FUNC of each FILE.py:FUNC, with the file's name where two functions are called alike."""
    short = [reward.rpartition(":")[2] for reward in rewards]
    return [name if short.count(name) == 1 else Path(reward).name for name, reward in zip(short, rewards, strict=True)]


def _chosen(config: Config, names: Sequence[str]) -> str | None:
    """--accuracy-reward may spell a function as --reward does, whose paths a stored run has made absolute."""
    given = config.accuracy_reward
    spelled = {Path(reward).name: name for reward, name in zip(config.reward, names, strict=True)}
    return spelled.get(Path(given).name, given) if given else None


def _function(name: str, model_judge: Judge, unsafe_code: bool) -> Callable[..., Any]:
    def judge(prompts: Any, completions: Any, answer: Any = None) -> Results[Score]:
        # The judge's words are dropped: it has read the gold answer, which no critic may.
        scores = model_judge(prompts, completions, answer)
        return Results(Failure(scores.errors[i]) if s is None else Score(s) for i, s in enumerate(scores))

    def code(completions: Any, test_list: Any, test_setup_code: Any = None, starter_code: Any = None) -> Any:
        # Only the flag can switch the sandbox off, and no column of the data.
        return code_reward(completions, test_list, test_setup_code, unsafe_code, starter_code)

    function = judge if name == "judge" else load_reward(name)
    if function is code_reward and not unsafe_code:
        require_sandbox()
    return code if function is code_reward else function

"""A run's sources of rewards and diagnostics: the task's grader, the user's functions, and the judge."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from binac_fast.config import Config
from binac_fast.config.code import is_object, short_name
from binac_fast.problem import Grade, Messages, Problem
from binac_fast.rewards import judge
from binac_fast.rewards.calling import Caller, RewardFunction, own_copy
from binac_fast.rewards.code import code_reward, require_sandbox
from binac_fast.rewards.endpoint import Endpoint
from binac_fast.rewards.loading import load_reward
from binac_fast.rewards.score import Failure, Results, Score, encodable, with_failures
from binac_fast.rewards.weighted import ENVIRONMENT, WeightedRewards

Diagnose = Callable[[Sequence[Problem], Sequence[str]], Sequence[str | None]]
Note = str | Failure | None


class Grading:
    """The judge only words requests and reads replies here, so that its model may be the engine's own."""

    def __init__(self, config: Config, reward: RewardFunction, diagnose: Diagnose | None) -> None:
        """`reward` and `diagnose` are the task's."""
        self.config, self._diagnose = config, diagnose
        names = _names(config.reward)
        functions = [self._function(name) for name in config.reward] or [reward]
        chosen = _chosen(config, names)
        self.rewards = WeightedRewards(functions, config.reward_weights, names, chosen, config.accuracy_threshold)
        self.rewards.state.max_steps = config.steps
        self._endpoint = _connect(config)
        self._judged: Sequence[Score | Failure] = ()
        self.outage = ""  # why the judge is of no more use. It is not raised here, as all ranks must stop together
        self.asks_judge, self.asks_critiques = "judge" in config.reward, config.judge_critiques
        self.has_diagnostics, self.has_endpoint = diagnose is not None, self._endpoint is not None

    @property
    def has_accuracy(self) -> bool:
        return self.rewards.has_accuracy

    def outcome(self, reward: float, total: float, success: bool | None) -> Grade:
        """The grade of an action that earned `reward`, in an episode that has earned `total`."""
        right = self.rewards.is_right(ENVIRONMENT, Score(total, correct=success))
        return Grade(reward, right, no_verdict=ENVIRONMENT if right is None else "")

    def gives_feedback(self, training: bool) -> bool:
        """Whether a grade may add to the diagnostics, verdicts aside. A built-in grader's words are all verdicts."""
        return self._uses_feedback(training) and not self.rewards.all_built_in

    def grade(
        self,
        problems: Sequence[Problem],
        texts: Sequence[str],
        ids: Sequence[Sequence[int]],
        judged: Sequence[Any],
        steps_done: int,
    ) -> tuple[list[Grade], dict[str, list[float]]]:
        """`judged` is read from the replies to `verdict_requests`. Also returns what was given to `log_metric`."""
        self.rewards.state.global_step, self._judged = steps_done, judged
        return self.rewards(problems, texts, ids), self.rewards.metrics

    def diagnose(self, items: Sequence[tuple[Problem, str]]) -> list[Note]:
        assert self._diagnose is not None
        problems = [own_copy(problem, "a problem") for problem, _ in items]
        return with_failures(self._diagnose(problems, [text for _, text in items]))

    def notes(self, found: Note, grade: Grade | None, critique: Note, training: bool, verdicts: bool) -> list[str]:
        """The distinct notes on one reply, from the task's diagnostics, its grade and the judge's critique."""
        grade = grade or Grade(None)
        verdict = verdicts and self.config.reward_feedback != "never" and grade.verdict
        notes = found, verdict, self._uses_feedback(training) and grade.feedback, critique
        return list(dict.fromkeys(encodable(note) for note in notes if note and isinstance(note, str)))

    def verdict_requests(self, problem: Problem, texts: Sequence[str]) -> judge.Requests[Score]:
        keywords = Caller(judge.verdict_requests, "judge").keywords([problem] * len(texts), texts, None, {})
        return judge.verdict_requests(**keywords)

    def critique_requests(self, problem: Problem, texts: Sequence[str]) -> judge.Requests[str]:
        return judge.critique_requests([problem.prompt] * len(texts), texts)

    def ask(self, conversations: list[Messages]) -> list[Note]:
        """The model at --judge-url."""
        assert self._endpoint is not None
        if self.outage:
            return [Failure(self.outage)] * len(conversations)
        replies = self._endpoint(conversations)
        self.outage = self._endpoint.outage(replies)
        return with_failures(replies)

    def _uses_feedback(self, training: bool) -> bool:
        return self.config.reward_feedback == "always" or (training and self.config.reward_feedback == "train")

    def _function(self, name: str) -> RewardFunction:
        def judge() -> Results[Score]:
            # The judge's words are dropped: it has read the gold answer, which no critic may.
            return Results(score if isinstance(score, Failure) else Score(score) for score in self._judged)

        def code(completions: Any, test_list: Any, test_setup_code: Any = None, starter_code: Any = None) -> Any:
            # Only the flag can switch the sandbox off, and no column of the data.
            return code_reward(completions, test_list, test_setup_code, self.config.unsafe_code, starter_code)

        function = judge if name == "judge" else load_reward(name)
        if function is code_reward and not self.config.unsafe_code:
            require_sandbox()
        return code if function is code_reward else function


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
    short = list(map(short_name, rewards))
    return [
        name if short.count(name) == 1 or is_object(reward) else Path(reward).name
        for name, reward in zip(short, rewards, strict=True)
    ]


def _chosen(config: Config, names: Sequence[str]) -> str | None:
    """--accuracy-reward may spell a function as --reward does, whose paths a stored run has made absolute."""
    given = config.accuracy_reward
    spelled = {Path(reward).name: name for reward, name in zip(config.reward, names, strict=True)}
    return spelled.get(Path(given).name, given) if given else None

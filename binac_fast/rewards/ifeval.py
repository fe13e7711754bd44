"""The instruction-following grader."""

from collections.abc import Mapping, Sequence
from typing import Any

from binac_fast.errors import require_extra
from binac_fast.rewards.columns import Texts, question_of, rows
from binac_fast.rewards.score import Failure, Results, Score, Verdict
from binac_fast.rewards.workers import Pool, in_parallel

Names = Sequence[Sequence[str] | None]
Arguments = Sequence[Sequence[Mapping[str, Any]] | None]

_pool = Pool("binac_fast.rewards.ifeval_check")


def ifeval_reward(
    completions: Texts, instruction_id_list: Names, kwargs: Arguments, prompts: Texts | None = None, **_: Any
) -> Results[Score]:
    """1 where a reply has words and meets all of its constraints. `correct` is IFEval's strict prompt-level metric."""
    require_checker()
    table = rows(completions, instruction_id_list=instruction_id_list, kwargs=kwargs, prompts=prompts)
    return Results(in_parallel(_grade, table))


def ifeval_diagnostics(
    completions: Texts, instruction_id_list: Names, kwargs: Arguments, prompts: Texts | None = None
) -> list[str]:
    """The constraints that each reply breaks."""
    scores = ifeval_reward(completions, instruction_id_list, kwargs, prompts)
    return ["The constraints could not be checked." if s is None or s.error else str(s.feedback) for s in scores]


def require_checker() -> None:
    require_extra("ifeval", "the IFEval grader", "lm_eval", "langdetect", "immutabledict", "nltk")


def _grade(reply: str, names: Any, arguments: Any, prompt: Any) -> Score | Failure | None:
    if names is None:
        return None
    if isinstance(names, str) or arguments is None or not 0 < len(names) == len(arguments):
        return Failure("`instruction_id_list` and `kwargs` must be lists with one entry per constraint")
    broken = _pool.check(reply, list(names), list(arguments), prompt and question_of(prompt))
    if isinstance(broken, Failure | Score):
        return broken
    worded = any(map(str.isalnum, reply))
    faults = broken if worded else ["The reply must have words.", *broken]
    feedback = "\n- ".join(["Broken constraints:", *faults]) if faults else "No constraint is broken."
    return Score(not faults, parsed=worded, feedback=Verdict(feedback), correct=not broken)

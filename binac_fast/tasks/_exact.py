"""Grading for tasks whose whole reply must be the answer."""

import re
from collections.abc import Sequence

from binac_fast.rewards import Score
from binac_fast.rewards.columns import Texts, rows


def exact_scores(completions: Texts, answer: Sequence[str], form: re.Pattern[str]) -> list[Score]:
    """A reply counts as parsed if it has the answer's `form`."""
    pairs = [(reply.strip(), gold) for reply, gold in rows(completions, answer=answer)]
    return [Score(reply == gold, parsed=bool(form.fullmatch(reply))) for reply, gold in pairs]

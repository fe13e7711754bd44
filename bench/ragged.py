"""Replies of ragged lengths, whatever the model samples. The lengths are assumed, and follow from the seeds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bench.ours import Ours
from binac_fast.engine.request import Request

SIGMA = 0.6  # of the log of a length
ANSWER_MEDIAN, FEEDBACK_MEDIAN = 200 / 512, 60 / 128  # as shares of their limits
PROBLEM_SEED = 4  # so many numbers at the start of a seed name the run, the step, the mode and the problem


def reply_length(seed: Sequence[int], limit: int, feedback: bool) -> int:
    """Lognormal. Half of an answer's variance is its problem's: a hard one has long attempts and long revisions."""
    own, problem = (np.random.default_rng([1, *numbers]).normal() for numbers in (seed, seed[:PROBLEM_SEED]))
    median, spread = (FEEDBACK_MEDIAN, own) if feedback else (ANSWER_MEDIAN, (own + problem) / 2**0.5)
    return int(np.clip(limit * median * np.exp(SIGMA * spread), 1, limit))


class RaggedReplies:
    """Ends Bi-NAC's replies as a stop token would: at once on a CPU, and on a GPU unseen until the round ends."""

    stop_ids = ()

    def __init__(self, ours: Ours) -> None:
        self._scheduler, self._submit = ours.engine.sampler, ours.engine.sampler.submit
        self._feedback_tokens = ours.assembly.config.max_feedback_tokens
        self._lengths: dict[int, int] = {}  # by the identity of a request's ids
        self._scheduler.submit, self._scheduler.stops = self.submit, self

    def submit(self, request: Request) -> None:
        limit = request.params.max_tokens
        length = self._lengths[id(request.ids)] = reply_length(request.seed, limit, limit == self._feedback_tokens)
        if not self._scheduler.batches.use_graphs:
            request.params = replace(request.params, max_tokens=length)
        self._submit(request)

    def stop_length(self, ids: Sequence[int], checked: int) -> int | None:
        return length if len(ids) >= (length := self._lengths[id(ids)]) else None

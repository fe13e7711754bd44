"""Drives rollouts, the sampler and the graders together, on a schedule that no duration can change.

Time is counted in decode passes. An urgent job's results are handed over one round after it began, and the others' when
their step has nothing else to wait for. If a job is not done by then, decoding waits for it.

Jobs run on the caller's thread, where users' code may rely on signals. While one takes long, a second thread decodes.
"""

import asyncio
import threading
import time
from collections import Counter, deque
from collections.abc import Coroutine, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar

import torch

from binac_fast.engine.decode import ROUND
from binac_fast.engine.engine import Engine
from binac_fast.engine.request import Request
from binac_fast.rollout.jobs import Batched, Call, Calls, Job, Lane
from binac_fast.rollout.loop import PLACE, Loop, Place

T = TypeVar("T")
Urgency = Literal["urgent", "patient", "scoring"]
# Seconds after which a job counts as long. On a CPU a second thread slows the kernels' own threads.
LONG_JOB = {"cuda": 0.002, "cpu": 0.05}
POLL = 0.002


class Stream:
    def __init__(self, engine: Engine) -> None:
        self.engine, self._sampler, self._loop = engine, engine.sampler, Loop()
        # Decode `passes`, their live `rows`, finished `replies`, and seconds `waited` for jobs.
        self.spent: Counter[str] = Counter()
        self._lanes: list[Lane] = []
        self._generating: dict[Request, tuple[Lane, asyncio.Future[None]]] = {}
        self._queue: deque[Job] = deque()  # yet to run
        self._urgent: deque[Job] = deque()  # yet to be handed over
        self._clock = 0

    def start(
        self, lane: Lane, coroutines: Mapping[tuple[int, ...], Coroutine[Any, Any, T]]
    ) -> "asyncio.Future[list[T]]":
        """Each coroutine's key seeds all that it samples. They advance whenever `finish` runs."""
        if lane not in self._lanes:
            self._lanes.append(lane)
        tasks = [self._loop.spawn(coroutine, Place(seed)) for seed, coroutine in coroutines.items()]

        async def together() -> list[T]:
            return list(await asyncio.gather(*tasks))

        return self._loop.spawn(together(), Place(()))

    def finish(self, lane: Lane, goal: "asyncio.Future[T]") -> T:
        """Run until this result of `start` is there. An error ends every rollout."""
        try:
            while not goal.done():
                self._work(lane, goal) if self._queue else self._tick(lane, goal)
            self._lanes.remove(lane)
            return goal.result()
        except BaseException:
            self.clear()
            raise

    def forget(self) -> None:
        """With nothing in flight, empty the KV cache: what follows then does not depend on what went before."""
        if not self._lanes:
            self.engine.cache.clear()

    def clear(self) -> None:
        for task in asyncio.all_tasks(self._loop):
            self._loop.call_soon(task.cancel)
        self._loop.settle()
        for pending in (self._lanes, self._generating, self._queue, self._urgent):
            pending.clear()
        self._sampler.clear()

    def close(self) -> None:
        if not self._loop.is_closed():
            self.clear()
            self._loop.close()

    def sample(self, lane: Lane, request: Request) -> "asyncio.Future[None]":
        self._sampler.submit(request)
        self._generating[request] = lane, (future := self._loop.create_future())
        lane.busy += 1
        return future

    def call(
        self, lane: Lane, urgency: Urgency, function: Batched, items: Sequence[Any], kind: Hashable = None
    ) -> "asyncio.Future[list[Any]]":
        """`function`'s results for these items. It may get other calls' items of the same `kind` with them."""
        call = Call(PLACE.get().child().path, items, self._loop.create_future())
        getattr(lane, urgency).setdefault((function, kind), []).append(call)
        lane.busy += urgency == "urgent"
        return call.future

    def _work(self, lane: Lane, goal: "asyncio.Future[Any]") -> None:
        over, device = threading.Event(), self.engine.decoder.runtime.device

        def decode() -> float:
            """Returns the seconds in which it had work."""
            working = 0.0
            over.wait(LONG_JOB.get(device.type, 0))
            with torch.cuda.device(device if device.type == "cuda" else -1):
                while not over.is_set():
                    moved = time.perf_counter()
                    if self._tick(lane, goal):
                        working += time.perf_counter() - moved
                    else:
                        over.wait(POLL)
            return working

        start = time.perf_counter()
        with ThreadPoolExecutor(1) as thread:
            beside = thread.submit(decode)
            try:
                while self._queue and not beside.done():
                    self._queue.popleft().run()
            finally:
                over.set()
        self.spent.update({"waited": time.perf_counter() - start - beside.result()})

    def _tick(self, lane: Lane, goal: "asyncio.Future[Any]") -> bool:
        """The schedule's next move. False if there is none until a job is done."""
        self._loop.settle()
        if goal.done():
            return False
        for each in self._lanes:
            self._start_jobs(each)
        if due := [job for job in self._urgent if job.due <= self._clock or not self._sampler.busy]:
            if not due[-1].done:
                return False
            for job in due:
                self._urgent.popleft().deliver()
                job.lane.busy -= len(job.calls)
        elif lane.started and not lane.busy:
            if not lane.started[-1].done:
                return False
            while lane.started:
                lane.started.popleft().deliver()
        elif lane.scoring and not lane.busy:  # a step's are scored together, so always in the same micro-batches
            for job in self._jobs(lane, lane.scoring, 1):
                job.run()
                job.deliver()
        elif self._sampler.busy:
            self._decode()
        else:
            self._loop.settle(POLL)
        return True

    def _start_jobs(self, lane: Lane) -> None:
        urgent, patient = (
            self._jobs(lane, lane.urgent, 1),
            self._jobs(lane, lane.patient, lane.calls_a_job if lane.busy else 1),
        )
        self._urgent += urgent
        lane.started += patient
        self._queue += urgent + patient

    def _jobs(self, lane: Lane, calls: Calls, least: int) -> list[Job]:
        ready = sorted(
            (key for key in calls if len(calls[key]) >= least), key=lambda key: min(c.place for c in calls[key])
        )
        return [Job(lane, key[0], calls.pop(key), self._clock + ROUND) for key in ready]

    def _decode(self) -> None:
        finished, passes, rows = self._sampler.advance()
        self._clock += passes or ROUND
        self.spent.update(passes=passes, rows=rows, replies=len(finished))
        for request in finished:
            lane, future = self._generating.pop(request)
            lane.busy -= 1
            if not future.cancelled():
                future.set_result(None)

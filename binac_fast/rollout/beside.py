"""Decoding on a second thread while the caller's thread runs users' code, which may rely on signals."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from threading import Event, Lock

import torch

from binac_fast.engine.request import Wait
from binac_fast.rollout.jobs import Job

# Seconds after which a job counts as long. On a CPU a second thread slows the kernels' own threads.
LONG_JOB = {"cuda": 0.002, "cpu": 0.05}
POLL = 0.002
# Each launch gives up the GIL. By default a job that runs Python would then keep it for 5 ms, longer than a GPU's pass.
SWITCH_INTERVAL = 5e-5


class SecondThread:
    def __init__(self, device: torch.device) -> None:
        self._device, self._over, self._moving = device, Event(), Lock()

    def run_jobs(self, queue: deque[Job], move: Callable[[Wait], bool]) -> float:
        """Run the queue's jobs on this thread, while a second thread calls `move` again and again.

        `move` returns whether it had any work. Before it captures a CUDA graph it must call its argument, which waits
        for the running job and leaves the later ones in the queue. The result is the seconds without any work.
        """
        self._over = over = Event()
        capturing, start = Event(), time.perf_counter()
        stream = torch.cuda.current_stream() if self._device.type == "cuda" else None  # it orders both threads' work
        with ThreadPoolExecutor(1) as thread:
            try:
                beside = thread.submit(self._keep_moving, move, over, capturing, stream)
                while queue and not beside.done() and not capturing.is_set():
                    queue.popleft().run()
            finally:
                over.set()
        return time.perf_counter() - start - beside.result()

    def stop(self) -> None:
        """Wait for the last move to end, in case an interrupt kept `run_jobs` from doing so."""
        self._over.set()
        with self._moving:
            pass

    def _keep_moving(
        self, move: Callable[[Wait], bool], over: Event, capturing: Event, stream: torch.cuda.Stream | None
    ) -> float:
        working, device = 0.0, self._device

        def wait_for_job() -> None:
            """Wait for the running job. If it synchronised the GPU, as a reward model does, a capture would fail."""
            nonlocal working
            capturing.set()
            paused = time.perf_counter()
            over.wait()
            working -= time.perf_counter() - paused

        if over.wait(LONG_JOB.get(device.type, 0)):
            return working
        with self._moving, _switching_often(), torch.cuda.device(device if stream else -1), stream or nullcontext():
            while not over.is_set():
                start = time.perf_counter()
                if move(wait_for_job):
                    working += time.perf_counter() - start
                else:
                    over.wait(POLL)
        return working


@contextmanager
def _switching_often() -> Iterator[None]:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, SWITCH_INTERVAL))
    try:
        yield
    finally:
        sys.setswitchinterval(usual)

"""How long a GPU would wait for the host and for a user's reward, on a stubbed device that keeps a GPU's pace."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from bench.inputs import random_reward
from bench.paced import ProcessorClock, paced_binac
from bench.sheet import OURS, Figure, Sheet
from bench.workloads import GPU, Trees

IDLE_SECONDS = 0.05  # a step, at most
REWARD_SECONDS = 0.15  # a call
STEPS = 3  # that are timed with each reward, from the run's start
WARM_UP = 2  # steps before the host's time is counted


def measure(sheet: Sheet) -> None:
    trees, threads = sheet.work.host.trees, torch.get_num_threads()
    trees = replace(trees, count=min(trees.count, GPU.trees.count))
    seconds = REWARD_SECONDS if trees == GPU.trees else REWARD_SECONDS / 100  # tiny sizes only show that it runs
    torch.set_num_threads(1)  # idle threads spin, which counts as processor time
    try:
        _host(sheet, trees)
        instant, expected = _steps(sheet, trees, "an instant reward", lambda: None)
        for kind, delay in {"waits": time.sleep, "computes": _compute}.items():
            slow, samples = _steps(sheet, trees, f"a reward that {kind}", lambda delay=delay: delay(seconds))
            sheet.require(f"replies and rewards, with a reward that {kind}", float(samples != expected), 0)
            sheet.line(f"stalls.{kind}", slow.value, instant)
    finally:
        torch.set_num_threads(threads)


def _host(sheet: Sheet, trees: Trees) -> None:
    steps = sheet.work.ragged_steps
    with paced_binac(trees, WARM_UP + steps, ProcessorClock()) as (ours, device):
        for _ in range(WARM_UP):
            ours.step()
        device.outside = device.idle = 0.0
        for _ in range(steps):
            ours.step()
    sheet.enter(f"{OURS}, processor time a step outside decode rounds", device.outside / steps)
    idle = sheet.enter(f"{OURS}, the part of that in which the device has no work", device.idle / steps)
    sheet.line("stalls.host", idle.value, Figure("limit", IDLE_SECONDS))


def _steps(sheet: Sheet, trees: Trees, name: str, delay: Callable[[], None]) -> tuple[Figure, list[object]]:
    def reward(completion_ids: Sequence[Sequence[int]]) -> list[float]:
        delay()
        return random_reward(completion_ids)

    with paced_binac(trees, STEPS, reward=reward) as (ours, _):
        start = time.perf_counter()
        samples: list[object] = [ours.step().samples for _ in range(STEPS)]
        return sheet.enter(f"{OURS}, {STEPS} steps with {name}", time.perf_counter() - start), samples


def _compute(seconds: float) -> None:
    """Run Python, which holds the GIL."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass

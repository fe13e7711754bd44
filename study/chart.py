"""The attempts' reward in training, against tokens and time: the mean of an arm's seeds, from worst to best."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from study.findings import Findings
from study.trial import Result

COSTS = {
    "generated_tokens": "Tokens generated in training",
    "processor_time": "Processor seconds in training",
    "train_time": "Seconds in training",
}
POINTS = 8


def draw(findings: Sequence[Findings], path: Path) -> None:
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "binac"}):
        figure = Figure(figsize=(9, 3.2 * len(findings)), layout="constrained")
        panels = figure.subplots(len(findings), 2, sharey="row", squeeze=False)
        for row, found in zip(panels, findings, strict=True):
            for panel, cost in zip(row, ("generated_tokens", found.time), strict=True):
                _panel(panel, found, cost)
            row[0].set_ylabel(f"{found.task}: reward of the attempts")
        figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _panel(panel: Axes, found: Findings, cost: str) -> None:
    for index, (name, runs) in enumerate(found.arms.items()):
        (costs, rewards), colour = points(runs, cost), colormaps["tab10"](index)
        panel.plot(costs, rewards.mean(0), color=colour, marker="o", ms=3, label=name)
        panel.fill_between(costs, rewards.min(0), rewards.max(0), color=colour, alpha=0.12, lw=0)
    panel.set_xlabel(COSTS[cost])
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.2)


def points(runs: Sequence[Result], cost: str) -> tuple[np.ndarray, np.ndarray]:
    """The mean cost [points] and each seed's reward [seeds, points], over equal shares of a run's steps."""
    count = min(POINTS, *(len(run.steps) for run in runs))
    curves = [np.array([[s[cost], s.get("attempt_reward", s["reward"])] for s in run.steps], float) for run in runs]
    means = np.array([[np.nanmean(part, 0) for part in np.array_split(curve, count)] for curve in curves])
    return means[..., 0].mean(0), means[..., 1]

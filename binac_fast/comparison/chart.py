"""A comparison's curves. Each task has a row: accuracy against tokens and against time, and the training reward."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from binac_fast.comparison.arms import Arm
from binac_fast.comparison.findings import common_reach
from binac_fast.comparison.results import CLOCKS, TOKENS, Result
from binac_fast.comparison.tables import SECONDS
from binac_fast.errors import one_line
from binac_fast.runs.report.figures import finite

STYLE: dict[Any, Any] = {
    **{"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "binac", "text.parse_math": False, "text.usetex": False},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.2},
}
REWARD_POINTS = 12  # one step's reward is noisy, so a run's steps are averaged in this many parts
KEY = {
    "attempt, mean of seeds": Line2D([], [], color="grey"),
    "revision, mean of seeds": Line2D([], [], color="grey", linestyle="--"),
    "one evaluation of an attempt": Line2D([], [], color="grey", linestyle="", marker="o", markersize=3),
}

Curve = tuple[np.ndarray, np.ndarray]  # a run's costs [points] and its values there [points]


def svg(tasks: Mapping[str, Sequence[Arm]], clock: str) -> str:
    with rc_context(STYLE):
        text = io.StringIO()
        draw(tasks, clock).savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def draw(tasks: Mapping[str, Sequence[Arm]], clock: str) -> Figure:
    figure = Figure(figsize=(12, 3.2 * len(tasks)), layout="constrained")
    for panels, (task, arms) in zip(figure.subplots(len(tasks), 3, squeeze=False), tasks.items(), strict=True):
        by_tokens, by_time, reward = panels
        palette = colormaps["tab10" if len(arms) <= 10 else "tab20"]
        colours = [palette(index % palette.N) for index in range(len(arms))]
        _accuracies(by_tokens, arms, colours, TOKENS)
        _accuracies(by_time, arms, colours, CLOCKS[clock])
        for arm, colour in zip(arms, colours, strict=True):
            if curves := [curve for run in arm.runs if (curve := rewards(run))]:
                reward.plot(*mean_curve(curves, max(costs[-1] for costs, _ in curves), [False] * len(curves)), c=colour)
        by_time.sharey(by_tokens)
        by_tokens.set_title(one_line(task), loc="left", fontweight="bold")
        by_tokens.set(xlabel="Tokens generated in training", ylabel="Held-out accuracy")
        by_time.set(xlabel=f"{SECONDS[clock].capitalize()} in training", ylabel="Held-out accuracy")
        reward.set(xlabel="Tokens generated in training", ylabel="Attempts' reward in training")
        for panel in (by_tokens, reward):
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        handles = [*(Line2D([], [], color=colour, linewidth=3) for colour in colours), *KEY.values()]
        labels = [*(one_line(arm.name) for arm in arms), *KEY]
        reward.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False)
    return figure


def _accuracies(panel: Axes, arms: Sequence[Arm], colours: Sequence[Any], cost: str) -> None:
    """Draw each arm's mean and each seed's evaluations, and a dotted line at the cost where the table is read."""
    end = max(run.steps[-1][cost] for arm in arms for run in arm.runs)
    panel.axvline(common_reach([run for arm in arms for run in arm.runs], cost), c="grey", ls=":", lw=1)
    for arm, colour in zip(arms, colours, strict=True):
        held = [run.stalled for run in arm.runs]
        attempts = [_evaluated(run, cost, "attempt_accuracy") for run in arm.runs]
        panel.plot(*mean_curve(attempts, end, held), c=colour)
        for curve in attempts:
            panel.plot(*curve, "o", c=colour, markersize=3, alpha=0.45, markeredgewidth=0)
        if arm.revises:
            revisions = [_evaluated(run, cost, "accuracy") for run in arm.runs]
            panel.plot(*mean_curve(revisions, end, held), c=colour, ls="--", lw=1)


def _evaluated(run: Result, cost: str, score: str) -> Curve:
    costs, scores = np.array([(line[cost], line[score]) for line in run.evaluations if score in line], float).T
    return costs, scores


def rewards(run: Result) -> Curve | None:
    """Return the mean tokens and the attempts' mean reward over equal parts of the run's steps, if any has a reward."""
    name = "attempt_reward" if run.revises else "reward"
    points = np.array([(line[TOKENS], line[name]) for line in run.logs.metrics if finite(line.get(name))], float)
    if not len(points):
        return None
    costs, values = np.array([part.mean(0) for part in np.array_split(points, min(REWARD_POINTS, len(points)))]).T
    return costs, values


def mean_curve(curves: Sequence[Curve], end: float, held: Sequence[bool]) -> Curve:
    """Average the curves over the costs that they all cover. One that is `held` keeps its last value up to `end`."""
    start = max(costs[0] for costs, _ in curves)
    stop = min(end if holds else costs[-1] for (costs, _), holds in zip(curves, held, strict=True))
    grid = np.unique(np.concatenate([[stop], *(costs for costs, _ in curves)]))
    grid = grid[(start <= grid) & (grid <= stop)]
    return grid, np.mean([np.interp(grid, *curve) for curve in curves], axis=0)

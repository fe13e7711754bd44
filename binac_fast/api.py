"""What the commands do. Each keyword is a flag's name with _ for -."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from binac_fast import evaluation
from binac_fast.assembly import assemble, read_task
from binac_fast.config import Config
from binac_fast.display import Display
from binac_fast.errors import UserError
from binac_fast.runs.checkpoint import Checkpoint
from binac_fast.runs.folder import RunFolder, latest_run, read_log, require_unused
from binac_fast.runs.records import Line, sample_lines
from binac_fast.runs.report import leave_report
from binac_fast.runs.stored import fresh_config, open_trained, resumable, resumed_config
from binac_fast.runs.trackers import require_trackers
from binac_fast.settings import read_settings
from binac_fast.signals import stop_requests
from binac_fast.tasks import Task, pose
from binac_fast.tasks.interactive import in_environment
from binac_fast.trainer import Trainer
from binac_fast.world import World, join_world

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    path: Path
    metrics: list[Line]  # the lines of metrics.jsonl
    evaluations: list[Line]  # and of eval.jsonl


def train(config: Location | None = None, *, quiet: bool = False, **settings: Any) -> Run:
    """Train with the settings of a TOML file, if any, and the keywords, which outrank it."""
    given = _given(config, settings)
    resume = given.get("resume", False)
    out = Path(given["out"]) if given.get("out") else latest_run() if resume else None
    with ExitStack() as stack:
        world = join_world(given.get("device"))
        folder: RunFolder | None = None  # on rank 0 alone

        def hold(opened: RunFolder) -> Path:
            nonlocal folder
            folder = stack.enter_context(closing(opened))
            return folder.path

        checkpoint = None
        if out and resume and out.is_dir():
            world.by_leader(lambda: hold(RunFolder(out)))
            checkpoint = world.by_leader(lambda: resumable(out))
        elif out:
            world.by_leader(lambda: require_unused(out))
        run_config, adapters = _starting_point(given, checkpoint)
        world.by_leader(lambda: require_trackers(run_config.report_to))
        task = read_task(run_config, training=True)
        if not task.train:
            raise UserError(f"the task {run_config.task} has no problems to train on")
        assembly = stack.enter_context(closing(assemble(run_config, task, world, adapters)))

        def create() -> Path:
            if folder:
                return folder.path
            path = hold(RunFolder(out) if out else RunFolder.dated(run_config))
            require_unused(path)  # another run may have come and gone while the model loaded
            return path

        path = world.by_leader(create)
        display = Display(quiet or not world.leads)
        if resume and not checkpoint:
            display.say(f"There is nothing to resume in {path}, so a new run starts.", "bold yellow")
        trainer = Trainer(assembly, folder, display, stack.enter_context(stop_requests()))
        if checkpoint:
            trainer.restore(checkpoint)
        if world.leads:
            stack.callback(leave_report, path, display.say)
        stack.enter_context(trainer.trackers)
        display.start(assembly, path, trainer.progress)
        stack.callback(display.stop)
        trainer.run()
        display.stop()
        run = world.by_leader(lambda: Run(path, read_log(path, "metrics"), read_log(path, "eval")))
        notes = trainer.verdict()
        display.summary(run.evaluations, trainer.latest_samples)
        display.say(f"Adapters, logs and checkpoints are in {path}")
        for note in notes:
            display.say(note, "bold yellow")
        return run


def evaluate(
    run: Location | None = None, config: Location | None = None, *, quiet: bool = False, **settings: Any
) -> evaluation.Evaluation:
    """Evaluate a run or a checkpoint; without one, the untrained `model` if that is given, else the latest run."""
    path, run_config, adapters = _trained(run, config, settings)
    task = read_task(run_config, training=False)
    if not task.test:
        raise UserError("there are no problems to evaluate: give --eval-size above 0")
    world = join_world(run_config.device)
    assembly, display = assemble(run_config, task, world, adapters), Display(quiet or not world.leads)
    display.setup(assembly)
    display.source(path, adapters)
    with closing(assembly):
        result = evaluation.evaluate(assembly, step=0)
    if result.unscored:
        raise UserError(f"the evaluation gave no score: {result.unscored}")
    del result.metrics["step"]
    display.table(result)
    return result


def solve(
    question: str, run: Location | None = None, config: Location | None = None, *, quiet: bool = False, **settings: Any
) -> list[Line]:
    """The turns in which a run answers a question: for Bi-NAC the attempt, the feedback and the revision."""
    if not question.strip():
        raise UserError("the question is empty")
    path, run_config, adapters = _trained(run, config, settings)
    problem = pose(run_config.task, question)
    if run_config.env:
        problem = in_environment(problem, run_config.env)
    judge_url = run_config.judge_url if problem.environment else None  # an environment may put questions to it
    ungraded = run_config.model_copy(
        update={"reward": [], "reward_weights": None, "accuracy_reward": None, "judge_url": judge_url}
    )
    assembly = assemble(ungraded, Task([], [problem]), World(), adapters)
    with closing(assembly):
        turns = sample_lines(assembly.method.solve(problem), 0, "solve", "")
    display = Display(quiet)
    display.source(path, adapters)
    display.transcript(turns)
    return turns


def _given(config: Location | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    return (read_settings(config) if config else {}) | dict(settings)


def _starting_point(given: Mapping[str, Any], checkpoint: Checkpoint | None) -> tuple[Config, Mapping[str, Any]]:
    if checkpoint is None:
        config = fresh_config(given)
        return config, config.starting_adapters()
    config = resumed_config(checkpoint.state, given)
    return config, {name: checkpoint.adapters / name for name in config.learning_rates()}


def _trained(
    run: Location | None, config: Location | None, settings: Mapping[str, Any]
) -> tuple[Path | None, Config, Mapping[str, Any]]:
    """The run to use, if any, with its config and its adapters' folders."""
    if "out" in settings:
        raise UserError("--out is for training; name a run as in `binac eval RUN` or `binac solve QUESTION --run RUN`")
    given = _given(config, settings)
    if run is None and "model" in given:
        return None, *_starting_point(given, None)
    path = latest_run() if run is None else Path(run)
    return path, *open_trained(path, given)

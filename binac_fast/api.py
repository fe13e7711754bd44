"""What the commands do. Each keyword is a flag's name with _ for -."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

from binac_fast.config import expanded
from binac_fast.engine.ranks import World, join_world
from binac_fast.errors import UserError
from binac_fast.inference.opening import no_verdicts, require_graders, restore_method, saved_step, trained
from binac_fast.inference.posing import Poser
from binac_fast.inference.solver import Solver
from binac_fast.runs.disk import write_json, writing
from binac_fast.runs.folder import TIMINGS, RunFolder, latest_run, read_log, require_unused
from binac_fast.runs.records import Line
from binac_fast.runs.report import leave_report
from binac_fast.runs.settings import given_settings, normalised
from binac_fast.runs.start import Start, fresh, resumed
from binac_fast.runs.trackers import require_trackers
from binac_fast.trainer import evaluation
from binac_fast.trainer.assembly import assemble
from binac_fast.trainer.callbacks import Callbacks, checked_callbacks
from binac_fast.trainer.changed_data import resumed_task, without_seen
from binac_fast.trainer.display import Display
from binac_fast.trainer.dry_run import show_dry_run
from binac_fast.trainer.loop import Trainer
from binac_fast.trainer.problems import read_task

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    """A finished run. It can be passed wherever the path of its folder is expected."""

    path: Path
    metrics: list[Line] = field(repr=False)  # the lines of metrics.jsonl
    evaluations: list[Line] = field(repr=False)  # the lines of eval.jsonl

    def __fspath__(self) -> str:
        return str(self.path)


@overload
def train(config: Location | None = None, *, dry_run: Literal[False] = False, **settings: Any) -> Run: ...
@overload
def train(config: Location | None = None, *, dry_run: Literal[True], **settings: Any) -> None: ...
def train(
    config: Location | None = None,
    *,
    quiet: bool = False,
    callbacks: Any = None,
    dry_run: bool = False,
    gpu_memory: float | None = None,
    **settings: Any,
) -> Run | None:
    """Train with the settings of a TOML file, if any, and the keywords, which outrank it."""
    given, listeners = given_settings(config, settings), checked_callbacks(callbacks)
    resume = given.get("resume", False)
    out = Path(str(given["out"])) if given.get("out") else latest_run() if resume else None
    if dry_run:
        show_dry_run(given, out, gpu_memory, Display(quiet))
        return None
    if gpu_memory is not None:
        raise UserError("--gpu-memory goes with --dry-run; training plans from the memory that is free")
    with ExitStack() as stack:
        world = join_world(given.get("device"))
        folder: RunFolder | None = None  # on rank 0 alone

        def hold(opened: RunFolder) -> Path:
            nonlocal folder
            folder = stack.enter_context(closing(opened))
            return folder.path

        if out and resume and out.is_dir():
            world.by_leader(lambda: hold(RunFolder(out)))
            start = _on_all_ranks(world, partial(resumed, out), given)
        else:
            world.by_leader(lambda: require_unused(out) if out else None)
            start = fresh(given)
        run_config = start.config
        world.by_leader(lambda: require_trackers(run_config.report_to))
        task = read_task(run_config, training=True)
        if not task.train:
            raise UserError(f"the task {run_config.task} has no problems to train on")
        timings = out / TIMINGS if out and start.checkpoint else None
        assembly = assemble(run_config, task, world, start.adapters, start.references, timings=timings)
        stack.enter_context(closing(assembly))
        problems, change = resumed_task(start, assembly.task)
        assembly = replace(assembly, task=problems)

        def create() -> Path:
            opened = folder or (RunFolder(out) if out else RunFolder.dated(run_config))
            if not folder:
                hold(opened)
            if not start.checkpoint:
                opened.clear()
            if assembly.kernels:
                with writing(opened.path):
                    write_json(opened.path / TIMINGS, assembly.kernels.record.model_dump())
            return opened.path

        path = world.by_leader(create)
        display = Display(quiet or not world.leads)
        if resume and not start.checkpoint:
            display.say(f"There is nothing to resume in {path}, so a new run starts.", "bold yellow")
        if change:
            display.say(f"The problems have changed: {change}.", "bold yellow")
        origin = world.by_leader(lambda: start.origin_of(path, assembly.model, problems))
        trainer = Trainer(assembly, folder, display, origin, Callbacks(listeners, assembly, path))
        if start.checkpoint:
            trainer.restore(start.checkpoint, start.edited)
        if world.leads:
            stack.callback(leave_report, path, display.say)
        stack.enter_context(trainer.trackers)
        display.start(assembly, path, trainer.progress)
        display.changes(start)
        stack.callback(display.stop)
        trainer.run()
        display.stop()
        run = world.by_leader(lambda: Run(path, read_log(path, "metrics"), read_log(path, "eval")))
        notes = trainer.verdict(run.metrics)
        on_these_problems = [line for line in run.evaluations if line["step"] > trainer.progress.data_changed_at]
        display.summary(path, on_these_problems, trainer.latest_samples)
        display.say(f"Adapters, logs and checkpoints are in {path}")
        display.best(path, trainer.progress.best_step)
        for note in notes:
            display.say(note, "bold yellow")
        return run


def evaluate(
    run: Location | None = None, config: Location | None = None, *, quiet: bool = False, **settings: Any
) -> evaluation.Evaluation:
    """Evaluate a run or a checkpoint; without one, the untrained `model` if that is given, else the latest run."""
    given = _given_for_use(config, settings)
    world = join_world(given.get("device"))
    start = _on_all_ranks(world, partial(_opened, run, reads_data=True), given)
    require_graders(start, start.config, grades=True)
    task = read_task(start.config, training=False)
    if not task.test:
        raise UserError("there are no problems to evaluate: give --eval-size above 0")
    task = without_seen(task, start)
    assembly = assemble(start.config, task, world, start.adapters, trains=False)
    assembly.grading.rewards.note_no_verdicts(no_verdicts(start))
    display = Display(quiet or not world.leads)
    display.setup(assembly)
    display.source(start)
    with closing(assembly), display.watching(assembly):
        restore_method(start, assembly.method)
        result = evaluation.evaluate(assembly, step=0, on_chunk=display.evaluating)
    if result.unscored:
        raise UserError(f"the evaluation gave no score: {result.unscored}")
    del result.metrics["step"]
    display.table(result)
    if (step := saved_step(start)) is not None:
        result.metrics["step"] = step
    return result


def load(run: Location | None = None, config: Location | None = None, **settings: Any) -> Solver:
    """Load a run, a checkpoint or an export, to `solve` batches of prompts. The default is that of `evaluate`."""
    return Solver(opened(run, config, settings))


def solve(
    question: str, run: Location | None = None, config: Location | None = None, *, quiet: bool = False, **settings: Any
) -> list[Line]:
    """Answer a question and return the turns, which for Bi-NAC are the attempt, the feedback and the revision."""
    start = opened(run, config, settings)
    Poser(start).pose(question)  # a bad question is refused before the weights are loaded
    with Solver(start) as solver:
        (turns,) = solver.solve([question])
    display = Display(quiet)
    display.source(start)
    solver.describe(display.say)
    display.transcript(turns)
    return turns


def opened(run: Location | None, config: Location | None, settings: Mapping[str, Any]) -> Start:
    """Open a run to answer questions. Nothing trains here, so `temperature` is taken to mean `eval_temperature`."""
    if "temperature" in (settings := dict(settings)):
        settings.setdefault("eval_temperature", settings.pop("temperature"))
    if normalised(settings).get("reward"):
        raise UserError(
            "an answer to a free question is not graded, so --reward has no effect here; "
            "to give the critic diagnostics, use --checker FILE.py:FUNC"
        )
    return _opened(run, _given_for_use(config, settings), reads_data=False)


def _on_all_ranks(world: World, opening: Callable[[Mapping[str, Any]], Start], given: Mapping[str, Any]) -> Start:
    """Open a run on every rank. Rank 0 goes first and checks whether the run is trusted.

    The other ranks then open it themselves, since the user's Python objects cannot be sent to them.
    """
    own: list[Start] = []
    world.by_leader(lambda: own.append(opening(given)))
    return own[0] if own else opening({**given, "trust_run": True})


def _given_for_use(config: Location | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    if "out" in settings:
        raise UserError("--out is for training; name a run as in `binac eval RUN` or `binac solve QUESTION --run RUN`")
    return given_settings(config, settings)


def _opened(run: Location | None, given: Mapping[str, Any], *, reads_data: bool) -> Start:
    if run is None and "model" in given:
        # The default job's worked examples would turn the answer to any other question into SQL.
        start = fresh(given)
        return fresh({**given, "task": "numbers"}) if start.config.task == "sql" and not given.get("task") else start
    return trained(latest_run() if run is None else Path(expanded(run)), given, reads_data=reads_data)

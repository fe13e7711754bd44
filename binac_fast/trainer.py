"""The training loop: evaluate, step, log and save until the run is done or told to stop."""

from collections.abc import Callable
from pathlib import Path

from binac_fast.assembly import Assembly
from binac_fast.curriculum import fingerprint
from binac_fast.display import Display
from binac_fast.errors import Interrupted, UserError
from binac_fast.evaluation import evaluate
from binac_fast.optimizer import Optimizer
from binac_fast.runs.checkpoint import Checkpoint, Progress, State, save_checkpoint
from binac_fast.runs.export import export_adapter
from binac_fast.runs.folder import RunFolder
from binac_fast.runs.records import Line, reply_counts, total
from binac_fast.runs.stored import storable
from binac_fast.runs.trackers import Trackers
from binac_fast.step import Step, run_step

SHORTEST_REAL_RUN = 5  # a shorter one is a smoke test: it may learn nothing, and only says so


class Trainer:
    """Every rank runs it. Only rank 0 has a `folder`."""

    def __init__(
        self, assembly: Assembly, folder: RunFolder | None, display: Display, signal: Callable[[], int | None]
    ) -> None:
        self.assembly, self.folder, self.display, self._signal = assembly, folder, display, signal
        self.config, self.world = assembly.config, assembly.world
        self.optimizers = {
            name: Optimizer(assembly.engine.adapters[name], rate, self.config, self.world)
            for name, rate in self.config.learning_rates().items()
            if rate is not None
        }
        self._moments = {f"{name}.{key}": t for name, o in self.optimizers.items() for key, t in o.state.items()}
        self._data = fingerprint([*assembly.task.train, *assembly.task.test])
        self.progress = Progress()
        self.latest_samples: list[Line] = []
        self.trackers = Trackers(self.config, lambda warning: display.say(warning, "yellow"))

    def restore(self, checkpoint: Checkpoint) -> None:
        """The adapters were read from it when the model was assembled."""
        state = checkpoint.state
        if state.data != self._data:
            raise UserError(
                "cannot resume: the training or evaluation problems are not those that the run started with"
            )
        self.assembly.method.restore(state.method)
        checkpoint.load_optimizer(self._moments)
        self.progress = state.progress
        if self.progress.idle_steps >= self.config.patience:  # resumed after stopping for that, so try as long again
            self.progress.idle_steps, self.progress.idle_counts = 0, {}
        self._write(lambda folder: folder.rewind_logs(state.logs))

    def run(self) -> None:
        config, progress = self.config, self.progress
        self._save()  # before any line is logged, so that every run can be resumed
        self._write(lambda folder: self.trackers.open(folder.path))
        while True:
            spent = config.token_budget is not None and progress.generated_tokens >= config.token_budget
            last = spent or progress.step >= config.steps or progress.idle_steps >= config.patience
            if (last or self._evaluation_due()) and self.assembly.task.test and progress.evaluated != progress.step:
                self._evaluate()
                self._save()
            elif last or (progress.step % config.save_every == 0 and progress.step):
                self._save()
            if last:
                return
            self._obey_signal()
            self._log(run_step(self.assembly, self.optimizers, progress))

    def verdict(self) -> list[str]:
        """What the user must know about how the run ended. Raises if it must not pass for a success."""
        progress, counts = self.progress, total([self.progress.idle_counts])
        stalled = progress.idle_steps >= self.config.patience
        if not stalled and (any(progress.updates.values()) or not progress.step):
            return [
                f"The {name} never got a gradient: none of its replies had an advantage, so it is as it started."
                for name in self.optimizers
                if progress.step and not progress.updates.get(name)
            ]
        replies = max(counts["replies"], 1)
        if counts["correct"] == replies and any(progress.updates.values()):
            return [f"Stopped at step {progress.step}: every reply of the last {progress.idle_steps} steps was right."]
        message = (
            f"no reply had an advantage in the last {progress.idle_steps} steps, so they taught nothing: "
            f"{counts['cut_off'] / replies:.0%} of the replies were cut off, {counts['unparsed'] / replies:.0%} "
            f"unparsed, {counts['ungraded'] / replies:.0%} without a reward and {counts['correct'] / replies:.0%} right"
        )
        if stalled or progress.step >= SHORTEST_REAL_RUN:
            raise UserError(message)
        return [f"Nothing was learned: {message}."]

    def _log(self, step: Step) -> None:
        progress = self.progress
        progress.idle_steps = 0 if step.advantaged else progress.idle_steps + 1
        progress.idle_counts = (
            {} if step.advantaged else dict(total([progress.idle_counts, reply_counts(step.samples)]))
        )
        self._append("metrics", step.metrics, step.samples)
        self.display.step(self.config, progress, step.metrics, step.errors)

    def _evaluation_due(self) -> bool:
        progress, steps, tokens = self.progress, self.config.eval_every, self.config.eval_every_tokens
        by_steps = steps > 0 and progress.step % steps == 0
        by_tokens = tokens > 0 and progress.generated_tokens // tokens > progress.evaluated_tokens // tokens
        return progress.step == 0 or by_steps or by_tokens

    def _evaluate(self) -> None:
        def on_chunk(done: float) -> None:
            self._obey_signal()
            self.display.evaluating(done)

        progress = self.progress
        result = evaluate(self.assembly, progress.step, on_chunk)
        metrics = result.metrics | progress.spent()
        self._append("eval", metrics, result.samples)
        progress.evaluated, progress.evaluated_tokens = progress.step, progress.generated_tokens
        if (metrics.get("accuracy") or 0) > progress.best_accuracy:
            progress.best_step, progress.best_accuracy = progress.step, metrics.get("accuracy") or 0
        self.display.evaluation(result)

    def _append(self, log: str, line: Line, samples: list[Line]) -> None:
        def append(folder: RunFolder) -> None:
            folder.append("samples", samples)
            folder.append(log, [line])
            self.trackers.log(log, line)

        self._write(append)
        self.latest_samples = samples

    def _obey_signal(self) -> None:
        if number := next(filter(None, self.world.gather(self._signal())), None):
            self._save()
            raise Interrupted(number, f"stopped after step {self.progress.step} and saved; continue with --resume")

    def _save(self) -> None:
        engine = self.assembly.engine

        def write_adapters(root: Path) -> None:
            for name, adapter in engine.adapters.items():
                export_adapter(root / name, adapter, engine.scope, engine.chat, self.assembly.model.name)

        def save(folder: RunFolder) -> None:
            config = storable(self.config)
            state = State(config, self._data, self.progress, folder.sync_logs(), self.assembly.method.state())
            save_checkpoint(folder.path, state, self._moments, write_adapters, self.config.keep_checkpoints)

        self._write(save)

    def _write(self, action: Callable[[RunFolder], None]) -> None:
        self.world.by_leader(lambda: action(self.folder) if self.folder else None)

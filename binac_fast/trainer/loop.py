"""The training loop: evaluate, step, log and save until the run is done or told to stop."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from binac_fast.data.order import fingerprint
from binac_fast.errors import Interrupted, UserError
from binac_fast.runs.checkpoint import Checkpoint, State
from binac_fast.runs.folder import RunFolder, read_log
from binac_fast.runs.origin import Origin
from binac_fast.runs.records import Line, comparable, failures, reply_counts, total
from binac_fast.runs.saver import Saver
from binac_fast.runs.state import Progress, checkpoints
from binac_fast.runs.stored import require_steps_left, storable
from binac_fast.runs.trackers import Trackers
from binac_fast.runs.verdict import verdict
from binac_fast.trainer.advice import sparse_advice
from binac_fast.trainer.assembly import Assembly
from binac_fast.trainer.callbacks import Callbacks
from binac_fast.trainer.display import Display
from binac_fast.trainer.evaluation import evaluate, settle_verdicts
from binac_fast.trainer.lookahead import Lookahead
from binac_fast.trainer.optimizer import Optimizer
from binac_fast.trainer.signals import StopRequests
from binac_fast.trainer.step import run_step
from binac_fast.trainer.step_metrics import Step

EARLY_ADVICE = 10  # the step after which a long run says that its attempts earn nothing


class Trainer:
    """Every rank runs a trainer. Only that of rank 0 has a `folder` to write to."""

    def __init__(
        self, assembly: Assembly, folder: RunFolder | None, display: Display, origin: Origin, callbacks: Callbacks
    ) -> None:
        self.assembly, self.folder, self.display = assembly, folder, display
        self.config, self.world, self._callbacks = assembly.config, assembly.world, callbacks
        self.optimizers = {
            name: Optimizer(assembly.engine.adapters[name], rate, self.config, self.world)
            for name, rate in self.config.learning_rates().items()
            if rate is not None
        }
        self._moments = {f"{name}.{key}": t for name, o in self.optimizers.items() for key, t in o.state.items()}
        self._ahead = Lookahead(assembly)
        self.progress = Progress(critic_endpoint_tokens=0 if assembly.grading.critic else None)
        self.latest_samples: list[Line] = []
        self.trackers = Trackers(self.config, lambda warning: display.say(warning, "yellow"))
        data = fingerprint([*assembly.task.train, *assembly.task.test])
        state = State(storable(self.config), data, self.progress, {}, None, origin)
        self._saver = folder and Saver(
            folder, state, assembly.engine, self._moments | self._ahead.earlier, assembly.model.name
        )
        self._finished = 0  # the last step that is logged, and so can be saved
        self._grading_failed = False  # whether grading failed for every reply of the last step

    def restore(self, checkpoint: Checkpoint, edited: list[str]) -> None:
        """Restore all but the adapters, which `assemble` has read. `edited` lists files that have changed since."""
        state = checkpoint.state
        require_steps_left(self.config, state)
        try:
            self.assembly.method.restore(state.method)
        except (LookupError, TypeError) as error:
            raise UserError(f"the checkpoint {checkpoint.path} has a damaged state.json: {error!r}") from None
        checkpoint.load_optimizer(self._moments, optional=self._ahead.earlier)
        self.progress = progress = state.progress
        self.assembly.grading.rewards.note_no_verdicts(progress.no_verdicts)
        progress.edited = list(dict.fromkeys(progress.edited + edited))
        if progress.idle_steps >= self.config.patience:  # resumed after stopping for that, so try as long again
            progress.idle_steps, progress.idle_counts = 0, {}
        if progress.best_step is not None and self.config.eval_split != "validation":
            progress.kept_step, progress.best_step = progress.best_step, None

        def rewind(folder: RunFolder) -> None:
            for path in folder.rewind_logs(state.logs, progress.step):
                self.display.say(f"{path} was cut short, and goes on from its last whole line.", "yellow")

        self._write(rewind)

    def run(self) -> None:
        """Train. However that ends, the last finished step is saved, without waiting for any other rank."""
        self._keep()
        with StopRequests(self._save_on_signal) as stop:
            try:
                self._loop(stop)
            except BaseException:
                if number := stop.received:  # the signal may have ended another rank or a grader first
                    self._save_alone()
                    raise Interrupted(number, self._stopped()) from None
                with suppress(UserError):
                    self._save_alone()
                    if self._finished:
                        self.display.say(f"Step {self._finished} is saved; --resume continues from it.", "yellow")
                raise

    def _loop(self, stop: StopRequests) -> None:
        config, progress, callbacks = self.config, self.progress, self._callbacks
        self._save()  # before any line is logged, so that every run can be resumed
        with stop.interruptible():
            self._write(lambda folder: self.trackers.open(folder.path))
        callbacks.begin(progress)
        first = progress.step
        wait_for_copy = self._saver.wait_for_copy if self._saver else None
        while True:
            last = progress.is_over(config)
            told = callbacks.asks("should_training_stop")
            due = callbacks.asks("should_evaluate") or last or told or self._evaluation_due()
            if evaluating := due and bool(self.assembly.task.test) and progress.evaluated != progress.step:
                self._evaluate(stop, last or told)
                told |= callbacks.asks("should_training_stop")
            if callbacks.asks("should_save") or evaluating or last or told or progress.step % config.save_every == 0:
                self._save()
                if progress.step > first:
                    callbacks.after_save()
            if last or told:
                break
            self._obey_signal(stop)
            callbacks.before_step()
            with stop.interruptible():
                step = run_step(self.assembly, self.optimizers, self._ahead, progress, wait_for_copy)
            self._log(step)
            callbacks.after_step(progress, step.metrics)
        if not last:
            self.display.say(f"A callback stopped the run after step {progress.step}.")
        callbacks.end()

    def verdict(self, metrics: Sequence[Line]) -> list[str]:
        """Return what the user must know about how the run ended, or raise if the run must not pass for a success."""
        has_accuracy = self.assembly.grading.has_accuracy
        notes, failure = verdict(self.progress, self.config.patience, self.optimizers, has_accuracy)
        advice = sparse_advice(self.config, metrics)
        if failure:
            raise UserError(". ".join([failure, *advice]))
        return notes + advice

    def _log(self, step: Step) -> None:
        settle_verdicts(self.assembly, step.samples)
        progress, counts = self.progress, reply_counts(step.samples)
        failed = counts["failed"] == counts["replies"] > 0
        if failed and self._grading_failed:
            raise UserError(f"no reply got a reward in two steps running: {failures(step.samples)}")
        self._grading_failed = failed
        progress.idle_steps = 0 if step.advantaged else progress.idle_steps + 1
        progress.idle_counts = {} if step.advantaged else dict(total([progress.idle_counts, counts]))
        edited, progress.edited = progress.edited, []
        self._append("metrics", step.metrics | ({"edited": edited} if edited else {}), step.samples)
        self.display.step(self.config, progress, step.metrics, step.errors)
        if progress.step == EARLY_ADVICE < self.config.steps and self.folder:
            for advice in sparse_advice(self.config, read_log(self.folder.path, "metrics")):
                self.display.say(advice, "yellow")
        if progress.read_rewards:
            self.display.reward_text()

    def _evaluation_due(self) -> bool:
        progress, steps, tokens = self.progress, self.config.eval_every, self.config.eval_every_tokens
        by_steps = steps > 0 and progress.step % steps == 0
        by_tokens = tokens > 0 and progress.generated_tokens // tokens > progress.evaluated_tokens // tokens
        return progress.step == 0 or by_steps or by_tokens

    def _evaluate(self, stop: StopRequests, last: bool) -> None:
        def on_chunk(done: float) -> None:
            self._obey_signal(stop)
            self.display.evaluating(done)

        progress = self.progress
        with stop.interruptible():
            result = evaluate(self.assembly, progress.step, on_chunk)
        # Left unlogged, it runs again on --resume. A run that learned nothing has its own message.
        if last and result.unscored and result.errors and (any(progress.updates.values()) or not progress.step):
            raise UserError(f"the last evaluation gave no score: {result.unscored}")
        metrics = result.metrics | progress.spent()
        progress.evaluated, progress.evaluated_tokens = progress.step, progress.generated_tokens
        if self.config.eval_split == "validation":  # chosen on the test problems, its test score would be too high
            progress.best_step, progress.best_accuracy = self.world.by_leader(lambda: self._best(metrics))
        self._append("eval", metrics, result.samples)
        self.display.evaluation(result)
        self._callbacks.after_evaluation(metrics)

    def _best(self, latest: Line) -> tuple[int | None, float]:
        """Return the best of this step and the saved ones, and its score.

        All are compared anew, since the reward may have taken the place of the accuracy.
        """
        assert self.folder is not None
        name = "accuracy" if "accuracy" in latest else "reward"
        saved = [step for step in checkpoints(self.folder.path) if step > self.progress.data_changed_at]
        lines = [*(line for line in read_log(self.folder.path, "eval") if line["step"] in saved), latest]
        scores = [(line["step"], line[name]) for line in comparable(lines) if line.get(name) is not None]
        return max(scores, key=lambda pair: pair[1], default=(None, -1.0))

    def _append(self, log: str, line: Line, samples: list[Line]) -> None:
        def append(folder: RunFolder) -> None:
            folder.append("samples", samples)
            folder.append(log, [line])

        self._write(append)
        self.progress.no_verdicts = list(self.assembly.grading.rewards.no_verdicts)
        self._keep()
        self.latest_samples = samples
        self.trackers.log(log, line)

    def _obey_signal(self, stop: StopRequests) -> None:
        if number := next(filter(None, self.world.gather(stop.received)), None):
            stop.received = number
            raise KeyboardInterrupt

    def _keep(self) -> None:
        if self._saver:
            self._saver.keep(self.progress, self.assembly.method.state())
        self._finished = self.progress.step

    def _save(self) -> None:
        self.world.by_leader(self._save_alone)

    def _save_alone(self) -> None:
        if self._saver:
            self._saver.save()

    def _save_on_signal(self) -> str:
        try:
            self._save_alone()
        except UserError as error:
            return f"error: {error}"
        return self._stopped()

    def _stopped(self) -> str:
        return f"stopped after step {self._finished} and saved; continue with --resume"

    def _write(self, action: Callable[[RunFolder], None]) -> None:
        self.world.by_leader(lambda: action(self.folder) if self.folder else None)

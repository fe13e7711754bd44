"""A user's callbacks: transformers' TrainerCallback, or a function of each log line that returns True to stop."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from binac_fast.config.code import name_of
from binac_fast.errors import UserError
from binac_fast.runs.folder import read_log
from binac_fast.runs.records import Line
from binac_fast.runs.state import Progress
from binac_fast.trainer.assembly import Assembly

EVENTS = (
    *("on_init_end", "on_train_begin", "on_epoch_begin", "on_step_begin", "on_step_end", "on_log"),
    *("on_epoch_end", "on_evaluate", "on_save", "on_train_end"),
)
# These lie inside the optimiser's step or a batch of evaluation, where a transformers model would be at hand.
NEVER_CALLED = ("on_pre_optimizer_step", "on_optimizer_step", "on_substep_end", "on_prediction_step")


def checked_callbacks(given: Any) -> list[Any]:
    """Return the given callback or callbacks as a list of objects that have transformers' event methods."""
    callbacks = []
    for callback in given if isinstance(given, list | tuple) else [] if given is None else [given]:
        callback = callback() if isinstance(callback, type) else callback
        for event in NEVER_CALLED:
            if hasattr(callback, event) and not _is_transformers(getattr(callback, event)):
                raise UserError(f"the callback {name_of(callback)} has {event}, which is never called; use on_step_end")
        if any(hasattr(callback, event) for event in EVENTS):
            callbacks.append(callback)
        elif callable(callback):
            callbacks.append(_OnLog(callback))
        else:
            raise UserError(f"callbacks takes TrainerCallbacks and functions, not {callback!r:.60}")
    return callbacks


class _OnLog:
    def __init__(self, function: Callable[[Line], Any]) -> None:
        self._function = function

    def on_log(self, args: Any, state: Any, control: Any, logs: Line, **_: Any) -> None:
        result = self._function(logs)
        if getattr(result, "ndim", None) == 0:  # as NumPy and torch compare
            result = result.item()
        control.should_training_stop |= result is True


class Callbacks:
    """Calls the user's callbacks on each rank. If one asks to stop, save or evaluate, all ranks do so."""

    def __init__(self, callbacks: Sequence[Any], assembly: Assembly, run: Path) -> None:
        self._callbacks, self._assembly, self._run = callbacks, assembly, run
        config, leads = assembly.config, assembly.world.leads
        self._control: Any = SimpleNamespace()
        self._args: Any = SimpleNamespace(metric_for_best_model="")
        self._state: Any = SimpleNamespace(log_history=[])
        if callbacks:  # the import takes as long as torch's
            from transformers.trainer_callback import TrainerControl, TrainerState

            from binac_fast.trainer.callback_arguments import arguments_of

            self._control, self._args = TrainerControl(), arguments_of(config, run, assembly.world)
            self._state = TrainerState(
                max_steps=config.steps,
                logging_steps=1,
                eval_steps=config.eval_every,
                save_steps=config.save_every,
                is_world_process_zero=leads,
                is_local_process_zero=leads,
            )
            self._tokenizer = deepcopy(assembly.engine.chat.tokenizer)  # a call with truncation=True changes it
        self._in_epoch, self._data_changed_at = False, -1

    def begin(self, progress: Progress) -> None:
        self._data_changed_at = progress.data_changed_at
        if self._callbacks and progress.step:  # resumed
            lines = [*read_log(self._run, "metrics"), *map(_as_evaluation, read_log(self._run, "eval"))]
            self._state.log_history = sorted(lines, key=lambda line: line["step"])
            self._find_best()
        self._follow_accuracy()
        self._advance(progress)
        self._call("on_init_end")
        self._call("on_train_begin")

    def before_step(self) -> None:
        if not self._in_epoch:
            self._in_epoch = True
            self._call("on_epoch_begin")
        self._call("on_step_begin")

    def after_step(self, progress: Progress, metrics: Line) -> None:
        epochs_before = int(self._state.epoch)
        self._advance(progress)
        self._follow_accuracy()
        self._state.log_history.append(logs := metrics | {"epoch": self._state.epoch})
        self._call("on_step_end")
        self._call("on_log", logs=dict(logs))
        if int(self._state.epoch) > epochs_before:
            self._end_epoch()

    def after_evaluation(self, metrics: Line) -> None:
        self._follow_accuracy()
        self._state.log_history.append(logs := _as_evaluation(metrics))
        self._call("on_log", logs=dict(logs))
        self._call("on_evaluate", metrics=dict(logs))
        self._find_best()

    def after_save(self) -> None:
        self._call("on_save")

    def end(self) -> None:
        self._end_epoch()
        self._call("on_train_end")

    def asks(self, flag: str) -> bool:
        """Whether a callback has set this flag of `control` since it was last asked. Every rank calls this."""
        wanted = any(self._assembly.world.gather(bool(getattr(self._control, flag, False))))
        setattr(self._control, flag, False)
        return wanted

    def _advance(self, progress: Progress) -> None:
        self._state.global_step, self._state.epoch = progress.step, progress.drawn / len(self._assembly.task.train)

    def _end_epoch(self) -> None:
        if self._in_epoch:
            self._in_epoch = False
            self._call("on_epoch_end")

    def _follow_accuracy(self) -> None:
        """If the run has no accuracy, choose the best evaluation by its reward, among the earlier ones too."""
        if self._args.metric_for_best_model == "eval_accuracy" and not self._assembly.grading.has_accuracy:
            self._args.metric_for_best_model = "eval_reward"
            self._find_best()

    def _find_best(self) -> None:
        """Set `best_metric` from the evaluations that used the present problems and the present threshold."""
        threshold = self._assembly.config.accuracy_threshold
        lines = (line for line in self._state.log_history if line["step"] > self._data_changed_at)
        lines = (line for line in lines if line.get("eval_threshold", 1) == (1 if threshold is None else threshold))
        scores = (line.get(self._args.metric_for_best_model) for line in lines)
        self._state.best_metric = max((score for score in scores if score is not None), default=None)

    def _call(self, event: str, **keywords: Any) -> None:
        for callback in self._callbacks:
            if handler := getattr(callback, event, None):
                own = dict(keywords)
                if "logs" in own and _is_transformers(handler):  # its trackers warn of a list or a null
                    own["logs"] = {name: value for name, value in own["logs"].items() if isinstance(value, int | float)}
                result = handler(self._args, self._state, self._control, processing_class=self._tokenizer, **own)
                self._control = result if isinstance(result, type(self._control)) else self._control


def _is_transformers(handler: Any) -> bool:
    return str(getattr(handler, "__module__", "")).startswith("transformers.")


def _as_evaluation(metrics: Line) -> Line:
    return {name if name == "step" else f"eval_{name}": value for name, value in metrics.items()}

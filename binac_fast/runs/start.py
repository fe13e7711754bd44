"""What a command starts from: fresh adapters, a checkpoint to resume, or a trained run to use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from binac_fast.config import Config
from binac_fast.model.loading import Pretrained
from binac_fast.problem import Problem
from binac_fast.runs.checkpoint import Checkpoint
from binac_fast.runs.form import PromptForm
from binac_fast.runs.origin import CODE, STARTS, Origin, contents, edited, identify, same_model
from binac_fast.runs.stored import (
    fresh_config,
    open_trained,
    read_trained,
    resumable,
    resumed_config,
    run_of,
    same_task,
)
from binac_fast.runs.trust import signatures


@dataclass(frozen=True)
class Start:
    config: Config
    origin: Origin  # as far as it is known before the model and the problems are loaded
    adapters: Mapping[str, str | Path | None]  # the folders that they are read from
    references: Mapping[str, str | Path] = field(default_factory=dict)  # and what their KL terms pull towards
    path: Path | None = None  # the run or checkpoint
    checkpoint: Checkpoint | None = None  # if training continues from it
    edited: list[str] = field(default_factory=list)  # files that have changed since it was saved

    def origin_of(self, run: Path, model: Pretrained, problems: Sequence[Problem]) -> Origin:
        """For the checkpoints that training is about to write in `run`."""
        identity = self.origin.model or identify(model)
        return Origin(identity, self.origin.contents, PromptForm.of(problems), signatures(self.config, run))


def fresh(given: Mapping[str, Any]) -> Start:
    config = fresh_config(given)
    origin = Origin(contents=contents(config, CODE + STARTS))
    return Start(config, origin, config.starting_adapters(), kl_references(config))


def resumed(run: Path, given: Mapping[str, Any]) -> Start:
    if (checkpoint := resumable(run)) is None:
        return fresh(given)
    state = checkpoint.state
    config = resumed_config(run, state, given)
    model = same_model(state.origin, config, "resume")
    origin = Origin(model, state.origin.contents | contents(config, CODE))
    adapters = {name: checkpoint.adapters / name for name in config.learning_rates()}
    changes = edited(state.origin, state.config, config, model)
    return Start(config, origin, adapters, checkpoint.references, run, checkpoint, changes)


def trained(path: Path, given: Mapping[str, Any]) -> Start:
    config, adapters = open_trained(path, given)
    stored, origin = read_trained(path)
    changes = edited(origin, stored, config, same_model(origin, config, "use"))
    form = (origin.form or PromptForm.logged_in(run_of(path))) if same_task(config.task, stored, origin) else None
    return Start(config, replace(origin, form=form), adapters, path=path, edited=changes)


def kl_references(config: Config) -> dict[str, str]:
    """An adapter that starts fresh starts as the base model, and needs none."""
    rates = config.learning_rates()
    starts = config.starting_adapters().items() if config.beta else ()
    return {name: folder for name, folder in starts if folder and rates.get(name)}

"""What a command starts from: fresh adapters, a checkpoint to resume, or a trained run to use."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from binac_fast.config import Config
from binac_fast.config.public import public_names
from binac_fast.model.loading import Pretrained
from binac_fast.runs.checkpoint import Checkpoint
from binac_fast.runs.form import PromptForm
from binac_fast.runs.origin import CODE, STARTS, Origin, contents, edited, identify, same_model
from binac_fast.runs.stored import fresh_config, resumable, resumed_config
from binac_fast.runs.trust import signatures
from binac_fast.tasks import Task


@dataclass(frozen=True)
class Start:
    config: Config
    origin: Origin  # as far as it is known before the model and the problems are loaded
    adapters: Mapping[str, str | Path | None]  # the folders that they are read from
    references: Mapping[str, str | Path] = field(default_factory=dict)  # and what their KL terms pull towards
    path: Path | None = None  # the run or checkpoint
    checkpoint: Checkpoint | None = None  # if training continues from it
    edited: list[str] = field(default_factory=list)  # files that have changed since it was saved
    withheld: list[str] = field(default_factory=list)  # settings that an export leaves out, and nobody has given
    lost_turns: bool = False  # an earlier version stored turns round the question that not all problems may share

    def origin_of(self, run: Path, model: Pretrained, task: Task) -> Origin:
        """For the checkpoints that training is about to write in `run`."""
        identity, form = self.origin.model or identify(model), PromptForm.of([*task.train, *task.test])
        sizes = {"training": len(task.train), "evaluation": len(task.test)}
        public = sorted(public_names(type(self.config)))
        return Origin(identity, self.origin.contents, form, signatures(self.config, run), sizes, public)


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


def kl_references(config: Config) -> dict[str, str]:
    """An adapter that starts fresh starts as the base model, and needs none."""
    rates = config.learning_rates()
    starts = config.starting_adapters().items() if config.beta else ()
    return {name: folder for name, folder in starts if folder and rates.get(name)}

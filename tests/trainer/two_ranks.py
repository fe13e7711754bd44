"""Run under torchrun by test_torchrun.py: several checks in one job, since starting one is slow."""

import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch

import binac_fast
from binac_fast.engine.ranks import World, join_world
from binac_fast.runs.settings import make_config
from binac_fast.runs.state import Progress
from binac_fast.trainer.assembly import assemble
from binac_fast.trainer.optimizer import Optimizer
from binac_fast.trainer.problems import read_task
from binac_fast.trainer.step import apply_update
from binac_fast.types import Example, Update
from tests.commands import quick
from tests.tiny import perturb, sample, user

LENGTHS = (1, 3, 8, 20)
ADVANTAGES = {"spread": (1, -2, 0.5, 1), "one rank idle": (0, 0, 0.5, -1)}
METHODS = {
    "grpo scale": {"method": "grpo", "dynamic_sampling": True, "group_size": 2, "accuracy_threshold": None},
    "binac": {},
    "grpo": {},
    "grpo dynamic": {"method": "grpo", "dynamic_sampling": True, "group_size": 2},
    "sdpo": {"group_size": 4},
    "golf": {},
    "fcp": {"offline_steps": 1},
    "nlac": {"replay_batch": 3, "minibatches": 2},
    "binac selective": {"method": "binac", "critique_on": "unsolved", "distill_weight": 0.5}
    | {"group_size": 2, "feedbacks": 4, "explore_share": 0.5, "critique_share": 0.5},
}


def compared(model, out, method, staleness):
    """A run that one rank repeats, in fp32 so that the sums agree. Of its three problems a step, one rank has two."""
    sizes = {"steps": 3, "problems": 3, "eval_size": 3, "max_staleness": staleness}
    settings = {"method": method, "dtype": "float32", "quiet": True} | sizes | METHODS[method]
    return binac_fast.train(**quick(model, out / f"{method} {staleness}", **settings))


def first_moments(model, world):
    """AdamW's first moment after one step is a tenth of the normalised, clipped gradient."""
    config = make_config(quick(model, "", method="grpo", max_new_tokens=20, max_grad_norm=1e9, dtype="float32"))
    assembly = assemble(config, read_task(config, training=False), world, {})
    engine, moments = assembly.engine, {}
    for case, advantages in ADVANTAGES.items():
        perturb(engine.adapters["actor"])
        replies = [replace(sample(engine, [user("What?")], None, size, 1.0, size)[0], logp=None) for size in LENGTHS]
        examples = world.share([Example(*pair) for pair in zip(replies, advantages, strict=True)])
        optimizer = Optimizer(engine.adapters["actor"], 1e-12, config, world)
        update = Update("actor", examples, sum(len(example.completion.ids) for example in examples))
        apply_update(update, assembly, optimizer, optimizer.adapter, Progress())
        moments[case] = optimizer.state["exp_avg"]
    return moments


if __name__ == "__main__":
    model, out = sys.argv[1], Path(sys.argv[2])
    world = join_world("cpu")
    shared = first_moments(model, world)
    torch.save({"shared": shared, "alone": first_moments(model, World())}, out / f"moments-{world.rank}.pt")
    binac_fast.train(**quick(model, out / "whole", steps=4, problems=3))
    binac_fast.train(**quick(model, out / "halves", steps=2, problems=3))
    binac_fast.train(out=out / "halves", resume=True, steps=4, device="cpu")
    binac_fast.train(**quick(model, out / "one problem", problems=1, eval_size=1))
    binac_fast.train(**quick(model, out / "grpo", method="grpo", problems=1, scale_rewards="batch"))
    for method, staleness in product(METHODS, (0, 1)):
        compared(model, out, method, staleness)
    for method in ("golf", "fcp", "nlac"):
        settings = METHODS[method]
        binac_fast.train(**quick(model, out / f"{method} whole", method=method, problems=1, **settings))
        binac_fast.train(**quick(model, out / f"{method} halves", method=method, problems=1, steps=1, **settings))
        binac_fast.train(out=out / f"{method} halves", resume=True, steps=2, device="cpu")

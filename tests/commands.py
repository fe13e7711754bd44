"""Small runs of the real trainer on a tiny model."""

import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
TRAIN = [sys.executable, str(ROOT / "train.py")]


def varied(completions, **_):
    """A reward that a random model earns by chance, so that every step has something to learn."""
    return [sum(map(ord, str(text))) % 3 / 2 for text in completions]


def constant(completions, **_):
    return [0.0] * len(completions)


def right_once_trained(completions, trainer_state, **_):
    return varied(completions) if trainer_state.global_step == 0 else [1.0] * len(completions)


def huge(completions, **_):
    return [1e300 * score for score in varied(completions)]


def small(model, out, reward="varied", **changes):
    sizes = {"steps": 2, "problems": 2, "max_new_tokens": 5, "max_feedback_tokens": 3, "eval_size": 4, "lora_rank": 4}
    common = {"model": str(model), "out": str(out), "reward": [f"{__file__}:{reward}"], "device": "cpu"}
    return common | {"accuracy_threshold": 1} | sizes | changes


def quick(model, out, reward="varied", **changes):
    """`small` on a short file of questions. Generating and measuring the default task takes half of a small run."""
    return small(model, out, reward, **{"data": str(ROOT / "tests/questions.csv")} | changes)


def as_flags(settings):
    flags = []
    for name, value in settings.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        flags += [f"--{name.replace('_', '-')}", *map(str, values)]
    return flags

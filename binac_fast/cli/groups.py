"""Where --help shows a setting: under which heading, and for which commands."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from binac_fast.config import Config

# A heading covers the settings of `Config` from the one that it names up to the next heading's.
HEADINGS = {
    "model": "model and method",
    "task": "problems and rewards",
    "judge_url": "judge and sandbox",
    "steps": "steps and sampling",
    "lr": "optimiser",
    "lora_rank": "adapters",
    "eval_size": "evaluation",
    "out": "the run",
    "device": "hardware and speed",
}
# Patterns of the settings that have an effect without training. A command takes the others too, and does not list them.
ANSWERING = (
    *("model", "method", "task", "env", "column", "init_*", "judge_*", "unsafe_code", "trust_run", "seed"),
    *("max_*_tokens", "max_turns", "template_arguments", "critique_template", "revision_template", "condition"),
    *("raw_prompts", "revision_context", "eval_rounds", "eval_temperature", "top_p", "top_k"),
    *("device", "dtype", "kernels", "cache_tokens", "decode_rows", "draft_tokens"),
)
EVALUATING = (
    *ANSWERING,
    *("data", "eval_data", "reward*", "accuracy_*", "eval_size", "eval_split", "eval_samples", "eval_controls"),
    *("negative_condition", "successor_template"),
)
LISTED = {"train": ("*",), "eval": EVALUATING, "solve": ANSWERING, "serve": ANSWERING}


def shared_settings() -> Iterator[tuple[str, str]]:
    """The heading and the name of each setting that every method has."""
    heading = "settings"
    for name in Config.model_fields:
        heading = HEADINGS.get(name, heading)
        yield heading, name


def is_listed(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)

"""The sizes at which the cases run on a CPU and on a GPU."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from bench.architectures import ARCHITECTURES

Table = Literal["cpu", "gpu"]

RANK, ALPHA = 16, 32
# The optimisers do all their work, yet every call and every side sees the same weights and an unclipped gradient.
LR, MAX_GRAD_NORM = 1e-12, 1e9
GEMMA_2B = ARCHITECTURES["gemma-2b"]


@dataclass(frozen=True)
class Rollouts:
    problems: int
    group: int
    prompt: int | None  # tokens; None: GSM8K's questions
    reply: int

    @property
    def rows(self) -> int:
        return self.problems * self.group


@dataclass(frozen=True)
class Trees:
    """Of 2 attempts × 2 feedbacks × 2 revisions. The lengths are in tokens."""

    count: int
    prompt: int
    attempt: int
    feedback: int
    revision: int


@dataclass(frozen=True)
class Head:
    rows: int
    length: int
    hidden: int
    vocabulary: int
    trial_vocabulary: int | None = None  # settings are chosen on this many words, where all would take minutes


@dataclass(frozen=True)
class Attention:
    prefix: int = 1024
    replies: int = 8
    length: int = 256
    layers: int = 18  # that share one mask or layout


@dataclass(frozen=True)
class Host:
    trees: Trees = Trees(count=64, prompt=256, attempt=512, feedback=128, revision=512)
    entries: int = 4000  # in the KV cache
    prompts: int = 20_000  # at start-up, each of three times a tree's


@dataclass(frozen=True)
class Workload:
    table: Table  # whose cases, peers and targets apply
    device: str
    precision: Literal["float32", "bfloat16"]
    model: str | dict[str, Any]  # an alias, or the config of a Gemma with random weights
    rollouts: Rollouts
    trees: Trees
    head: Head
    trl_rows: tuple[int, ...]  # the micro-batches that TRL tries
    peft_rows: tuple[int, ...]  # and transformers + PEFT
    seconds: float  # spent on repeating each measurement; 0 times one call
    attention: Attention = Attention()
    host: Host = Host()
    ragged_steps: int = 8  # over which a step with ragged replies is averaged
    larger_model: str | None = None  # for decode at small batches; None: `model` again
    forest_tokens: int = 1_000_000
    probe: int = 2048  # the side of the square GEMM that measures the peak
    default_run: dict[str, Any] = field(default_factory=dict)  # settings that replace the product's defaults
    settings: str = ""  # a regular expression: only the peers' settings that it matches are tried

    @property
    def cuda(self) -> bool:
        return self.device == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision)


CPU = Workload(
    table="cpu",
    device="cpu",
    precision="float32",
    model="smollm2-135m",
    rollouts=Rollouts(problems=2, group=8, prompt=None, reply=64),
    trees=Trees(count=1, prompt=96, attempt=48, feedback=24, revision=48),
    head=Head(rows=8, length=64, hidden=2048, vocabulary=256_000, trial_vocabulary=32_768),
    trl_rows=(4, 16),
    peft_rows=(2, 4, 8),
    seconds=5.0,
    larger_model="smollm2-1.7b",
)
GPU = Workload(
    table="gpu",
    device="cuda",
    precision="bfloat16",
    model=GEMMA_2B,
    rollouts=Rollouts(problems=8, group=8, prompt=256, reply=512),
    trees=Trees(count=8, prompt=256, attempt=512, feedback=128, revision=512),
    head=Head(rows=16, length=512, hidden=2048, vocabulary=256_000),
    trl_rows=(8, 16),
    peft_rows=(4, 8),
    seconds=3.0,
    probe=8192,
)


def tiny(work: Workload) -> Workload:
    """The same cases at sizes that only show whether they run and agree."""
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    limits = {"max_prompt_tokens": 12, "max_new_tokens": 6, "max_feedback_tokens": 4, "max_diagnostic_tokens": 4}
    return replace(
        work,
        model=GEMMA_2B | sizes,
        larger_model=None,
        rollouts=Rollouts(problems=2, group=2, prompt=12, reply=6),
        trees=Trees(count=1, prompt=9, attempt=5, feedback=3, revision=4),
        head=Head(4, 5, 32, 3000, trial_vocabulary=work.head.trial_vocabulary and 1000),
        attention=Attention(prefix=20, replies=3, length=7, layers=2),
        host=Host(Trees(count=2, prompt=9, attempt=5, feedback=3, revision=5), entries=100, prompts=20),
        ragged_steps=2,
        trl_rows=(2, 4),
        peft_rows=(3,),
        seconds=0.0,
        forest_tokens=50_000,
        probe=32,
        default_run={"problems": 2, **limits},
    )

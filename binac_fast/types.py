"""What a method gets from the policy, and what it hands back to be trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from binac_fast.model.chat import Context
from binac_fast.problem import Grade, Messages
from binac_kernels.head import Objective

Metrics = dict[str, Sequence[float | None]]  # None: not known for that reply


@dataclass(frozen=True, eq=False)
class Reply:
    messages: Messages
    context: Context
    ids: Sequence[int]  # as sampled, with the token that ended it
    text: str
    adapter: str | None  # None: the base model
    temperature: float = 1.0  # at which its tokens are scored
    logp: Sequence[float] | None = None  # the ratio's denominator; None makes the ratio 1
    cut_off: bool = False
    version: int | None = None  # of the adapter that sampled it in this very context

    @property
    def full_text(self) -> str:
        """What graders read: with the start that the context wrote, such as the tag that opens a thought."""
        return self.context.opening + self.text


@dataclass(frozen=True, eq=False)
class Example:
    """Every token of the reply is a loss row, with advantage reward + λ·utility − baseline."""

    reply: Reply
    reward: float
    baseline: float = 0.0
    utility: float = 0.0
    weight: float = 1.0
    shaped: bool = False  # off-policy: the shaped term in place of the clipped ratio

    def advantage(self, objective: Objective) -> float:
        return self.reward + objective.utility_weight * self.utility - self.baseline


@dataclass(frozen=True)
class Update:
    """One optimiser step on the sum of the examples' losses, divided by `normaliser` summed over the ranks."""

    adapter: str
    examples: Sequence[Example]
    normaliser: float
    objective: Objective = field(default_factory=Objective)
    sequence_ratio: bool = False  # one importance ratio a reply: the geometric mean of its tokens'
    averages: tuple[str, float] | None = None  # an adapter that then moves this share of the way to `adapter`
    weighted_kl: bool = False  # each token's KL is multiplied by its own ratio, at the cost of a second head pass


@dataclass(frozen=True)
class Sample:
    """A line of samples.jsonl."""

    role: str
    reply: Reply
    grade: Grade | None = None
    parent: "Sample | None" = None  # the turn that it responds to
    observation: str = ""  # what an environment answered


@dataclass
class Rollout:
    samples: list[Sample] = field(default_factory=list)
    metrics: Metrics = field(default_factory=dict)  # each is logged as its mean over all ranks
    updates: list[Update] = field(default_factory=list)  # in order; every rank returns the same adapters


class Policy(Protocol):
    """All that a method sees of the model."""

    def sample(
        self, conversations: Sequence[Messages], adapter: str | None, max_tokens: int, temperature: float
    ) -> list[Reply]:
        """A reply to each conversation. Temperature 0 is greedy."""

    def score(self, replies: Sequence[Reply], adapter: str | None) -> list[list[float]]:
        """The log-prob of each reply's tokens in its context."""

    def move(self, reply: Reply, messages: Messages) -> Reply:
        """The same ids as a reply to another conversation, with no log-probs."""

    def write(self, messages: Messages, text: str, adapter: str) -> Reply:
        """A given text, with the end of the turn, as a reply."""

    def length(self, text: str | Messages) -> int:
        """In tokens. Messages are counted as a context, with the template."""

    def shorten(self, text: str, limit: int) -> str:
        """At most `limit` tokens of the text. Each cut is counted in the step's metrics."""

"""What a method gets from the policy, and what it hands back to be trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from binac_fast.model.chat import Context
from binac_fast.model.reply import as_reply
from binac_fast.problem import Grade, Messages, Problem
from binac_kernels.head import Objective

Metrics = dict[str, Sequence[float | None]]  # each is logged as its mean over all ranks. None: not known


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1)


@dataclass(eq=False)
class Completion:
    """One reply in its context, and a line of samples.jsonl."""

    messages: Messages
    context: Context
    ids: Sequence[int]  # as sampled, with the token that ended it
    text: str
    adapter: str | None  # None: the base model
    temperature: float = 1.0  # at which its tokens are scored
    logp: Sequence[float] | None = None  # the ratio's denominator; None makes the ratio 1
    cut_off: bool = False
    version: int | None = None  # the label of the weights that sampled it in this very context
    role: str = "attempt"
    parent: "Completion | None" = None  # the turn that it responds to
    grade: Grade | None = None
    observation: str = ""  # what an environment answered
    diagnostics: str = ""  # the notes on it that a method was given

    @property
    def sampled_text(self) -> str:
        """What reward functions get."""
        return as_reply(self.text, self.full_text, self.context.thought_markers)

    @property
    def full_text(self) -> str:
        """With the start that the context wrote, such as the tag that opens a thought."""
        whole = self.context.opening + self.text
        return as_reply(whole, whole, self.context.thought_markers)

    @property
    def reward(self) -> float | None:
        return None if self.grade is None else self.grade.reward

    @property
    def correct(self) -> bool | None:
        """None if that is not known: a reply that was not graded is no wrong one."""
        return None if self.grade is None else self.grade.correct


@dataclass(frozen=True)
class SelfDistillation:
    """A further loss term on a reply, in which a token's advantage is the teacher's log-prob less the policy's."""

    turn: Completion  # the same tokens, in the teacher's context
    weight: float


@dataclass(frozen=True, eq=False)
class Example:
    """Every token of the completion is a loss row, with advantage reward + λ·utility − baseline."""

    completion: Completion
    reward: float
    baseline: float = 0.0
    utility: float = 0.0
    weight: float = 1.0
    shaped: bool = False  # off-policy: the shaped term in place of the clipped ratio
    self_distillation: SelfDistillation | None = None

    def advantage(self, objective: Objective) -> float:
        return self.reward + objective.utility_weight * self.utility - self.baseline

    def teaches(self, objective: Objective) -> bool:
        """Whether any of its tokens has an advantage."""
        return bool(self.advantage(objective) or self.self_distillation)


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
    # Replies from elsewhere, whose loss is −weight·advantage·log-prob: no ratio, no KL, and none for unlikely tokens.
    distilled: Sequence[Example] = ()
    teacher: str | None = None  # the adapter of the examples' self-distillation; None: the base model
    self_distillation_cap: float = 2.0  # on that term's importance ratio


@dataclass
class Tree:
    """All that one problem's rollout gave."""

    problem: Problem
    turns: list[Completion] = field(default_factory=list)  # in the order in which they are logged
    metrics: Metrics = field(default_factory=dict)
    examples: list[Example] = field(default_factory=list)  # for `Method.updates`

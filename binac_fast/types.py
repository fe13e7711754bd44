"""What a method gets from the policy, and what it hands back to be trained on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from torch import Tensor

from binac_fast.model.chat import Context
from binac_fast.model.reply import as_reply
from binac_fast.problem import Grade, Messages, Problem
from binac_kernels.head import Objective

Metrics = dict[str, Sequence[float | None]]  # each is logged as the mean, over all ranks, of its values but None

# loss(logp, examples) gets a [tokens] tensor of log-probs for each example of a micro-batch, and returns their summed
# loss. It may pair that with tensors by name, whose means are logged. docs/extending.md lists its optional parameters.
Loss = Callable[..., Tensor | tuple[Tensor, Mapping[str, Tensor]]]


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
    """One reply in its context. It becomes a line of samples.jsonl."""

    messages: Messages
    context: Context
    ids: Sequence[int]  # as sampled, with the token that ended it
    text: str
    adapter: str | None  # None: the base model
    temperature: float = 1.0  # at which its tokens are scored
    logp: Sequence[float] | None = None  # the sampler's log-probs; with None, the importance ratio is 1
    cut_off: bool = False
    version: int | None = None  # the label of the weights that sampled it; None once it has another context
    role: str = "attempt"
    parent: "Completion | None" = None  # the turn that it responds to
    grade: Grade | None = None
    observation: str = ""  # what an environment answered
    diagnostics: str = ""  # what `Method.diagnose` found
    missing: str = ""  # why this turn is only an empty stand-in: a call of --critic-url failed

    @property
    def sampled_text(self) -> str:
        """The sampled text alone, as reward functions get it."""
        return as_reply(self.text, self.full_text, self.context.thought_markers)

    @property
    def full_text(self) -> str:
        """The text with any start that the context gave it, such as the tag that opens a thought."""
        whole = self.context.opening + self.text
        return as_reply(whole, whole, self.context.thought_markers)

    @property
    def reward(self) -> float | None:
        return None if self.grade is None else self.grade.reward

    @property
    def correct(self) -> bool | None:
        """Whether the reply is right, or None if it was not graded for that."""
        return None if self.grade is None else self.grade.correct


@dataclass(frozen=True, eq=False)
class Example:
    """A reply to train on. Each of its tokens has the advantage reward + λ·utility − baseline."""

    completion: Completion
    reward: float
    baseline: float = 0.0
    utility: float = 0.0
    weight: float = 1.0
    shaped: bool = False  # the reply is off-policy, and takes `Objective.shaping`'s term in place of the clipped ratio
    teacher: Completion | None = None  # the same ids in any context, which its `adapter` scores for `teacher_logp`

    def advantage(self, objective: Objective = Objective()) -> float:  # noqa: B008  (frozen)
        """λ is the objective's `utility_weight`, which is 0 by default."""
        return self.reward + objective.utility_weight * self.utility - self.baseline

    def teaches(self, objective: Objective) -> bool:
        """Whether it has an advantage or a teacher."""
        return bool(self.advantage(objective) or self.teacher)


@dataclass(frozen=True)
class Term:
    """More examples for an update, under a loss of their own. Its metrics are logged with `name/` in front."""

    name: str
    examples: Sequence[Example]
    loss: Loss


@dataclass(frozen=True)
class Update:
    """One optimiser step on the sum of the examples' losses, divided by `normaliser` summed over the ranks."""

    adapter: str
    examples: Sequence[Example]
    normaliser: float
    objective: Objective = field(default_factory=Objective)
    _: KW_ONLY
    loss: Loss | None = None  # replaces the fused `policy_loss`
    # `loss` is like the fused one: an example without an advantage or a teacher has only its KL term, if any.
    # Examples that teach nothing are then skipped. Otherwise `loss` gets every example.
    needs_advantage: bool = False
    terms: Sequence[Term] = ()  # their losses are added to the examples'
    averages: tuple[str, float] | None = None  # an adapter that then moves this share of the way to `adapter`


@dataclass
class Tree:
    """The result of one problem's rollout."""

    problem: Problem
    turns: list[Completion] = field(default_factory=list)  # in the order in which they are logged
    metrics: Metrics = field(default_factory=dict)
    examples: list[Example] = field(default_factory=list)  # for `Method.updates`

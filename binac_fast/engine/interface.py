"""The interface between the engine and all that lies above it: rollouts, the trainer, serving and the vLLM checks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch

from binac_fast.engine.request import Sampler
from binac_fast.engine.sums import Sums
from binac_fast.model.chat import ChatFormat
from binac_fast.model.lora import Adapter, Scope
from binac_fast.types import Completion, Update


class Engine(ABC):
    """Samples replies, scores them and computes gradients, for one base model and its adapters.

    `ModelEngine` does this with a decoder, and the dry run's `PlaceholderEngine` without any weights.
    """

    chat: ChatFormat  # turns messages into token ids, and ids into text
    device: torch.device  # where the adapters and their gradients lie
    vocabulary: int  # the number of token ids that the model has
    max_positions: int  # the most tokens in a conversation that the model was made for
    scope: Scope  # the tokens on which an adapter acts
    adapters: Mapping[str, Adapter]  # the present weights, by the names that the method uses
    references: Mapping[str, Adapter]  # what the KL term of the adapter of that name pulls towards, if not the base
    sampler: Sampler  # takes the requests for replies

    @property
    def longest_conversation(self) -> int:
        """The most tokens in a conversation that both the model and the sampler can hold."""
        return min(self.max_positions, self.sampler.positions)

    @property
    @abstractmethod
    def prefilled(self) -> int:
        """How many context tokens `score` and `backward` have computed so far because the KV cache lacked them."""

    @abstractmethod
    def score(self, replies: Sequence[Completion], adapter: Adapter | None) -> list[list[float]]:
        """Return the log-prob of each token of each reply, at the reply's temperature. None means the base model."""

    @abstractmethod
    def backward(self, update: Update, sampled_by: Adapter | None = None) -> Sums:
        """Set `adapters[update.adapter].grad` to the gradient of this rank's summed loss, and return its totals.

        The totals' `gap` compares the sampler's log-probs with the learner's under the same weights. If the replies
        came from an older copy of the adapter, pass it as `sampled_by`, and a few are scored again under it.
        """

    @abstractmethod
    def clear_cache(self) -> None:
        """Forget all cached keys and values. No request may be unfinished."""

"""What a model does to its head's output, and how a bias and a scale are folded into what the fused loss reads."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from binac_fast.errors import UserError

BIAS_COLUMNS = 16  # one holds the bias, and the others keep the rows aligned
CHANGED_LOGITS = "its logits are not its head's output, scaled and capped: its code or a hook changes them"


def ramp(vocabulary: int, device: torch.device) -> Tensor:
    """Return logits [1, 1, vocabulary] of both signs and of every size, to see what a model does to them."""
    logits = torch.logspace(-4, 7, vocabulary, device=device, dtype=torch.float32)
    logits[1:-1:2] *= -1
    return logits[None, None]


class Finish(NamedTuple):
    """A model's logits are softcap · tanh(scale · x / softcap), where x is its head's output."""

    scale: float
    softcap: float | None

    @classmethod
    def of(cls, logits: Tensor, vocabulary: int) -> "Finish":
        """Read the constants off the logits that a model made of the `ramp`."""
        before, after = ramp(vocabulary, logits.device).flatten(), logits.detach().flatten()
        if len(after):
            scale, top = float(f"{after[0] / before[0]:.6g}"), float(after[-1])
            finish = cls(scale, float(f"{top:.6g}") if top < 0.5 * scale * before[-1] else None)
            if scale > 0 and finish.explains(logits, vocabulary):
                return finish
        raise UserError(CHANGED_LOGITS)

    def explains(self, logits: Tensor, vocabulary: int) -> bool:
        """Whether these are the logits that it makes of the `ramp`."""
        expected = self.scale * ramp(vocabulary, logits.device)
        if self.softcap:
            expected = self.softcap * torch.tanh(expected / self.softcap)
        return logits.shape == expected.shape and torch.allclose(logits.float(), expected, rtol=1e-4, atol=0)


@torch.no_grad()
def require_linear(head: nn.Linear) -> None:
    """We read only a head's weight and bias, so a subclass with a forward of its own must compute the same."""
    if type(head).forward is not nn.Linear.forward:
        x = torch.randn(1, 2, head.in_features, generator=torch.Generator().manual_seed(0)).to(head.weight)
        ours, theirs = F.linear(x, head.weight, head.bias).float(), type(head).forward(head, x).float()
        if not (ours - theirs).norm() <= 2e-2 * ours.norm():
            raise UserError(f"its head, a {type(head).__name__}, computes something other than a linear map")


def weight_with_bias(head: nn.Linear) -> Tensor:
    """Return the head's weight, with its bias as one more column if it has one."""
    if head.bias is None:
        return head.weight
    return torch.cat([head.weight, F.pad(head.bias[:, None], (0, BIAS_COLUMNS - 1))], 1)


def input_with_bias(head: nn.Linear, hidden: Tensor) -> Tensor:
    """Return the input that goes with `weight_with_bias`."""
    return hidden if head.bias is None else F.pad(hidden, (0, BIAS_COLUMNS), value=1.0)

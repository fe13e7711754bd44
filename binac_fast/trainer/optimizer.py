"""AdamW on an adapter's flat weights, after the gradient has been summed over the ranks, normalised and checked."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw  # the class would import torch's compiler, which takes a second

from binac_fast.config import Config
from binac_fast.engine.ranks import World
from binac_fast.model.lora import Adapter

TORCH_DEFAULTS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


def schedule(config: Config, step: int) -> float:
    """The learning rate's factor at a step counted from 1."""
    if step <= config.warmup:
        return step / config.warmup
    done = (step - 1 - config.warmup) / (config.steps - config.warmup)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.lr_schedule]


class Optimizer:
    def __init__(self, adapter: Adapter, lr: float, config: Config, world: World) -> None:
        self.adapter, self.lr, self.config, self.world = adapter, lr, config, world
        weights = adapter.weights
        self.state: dict[str, Tensor] = {
            "step": weights.new_zeros(()),
            "exp_avg": torch.zeros_like(weights),
            "exp_avg_sq": torch.zeros_like(weights),
        }

    def rate(self, step: int) -> float:
        return self.lr * schedule(self.config, step)

    def apply(self, normaliser: float, step: int) -> float:
        """Take a step, and return the gradient's norm before clipping. If that is not finite, no weight changes."""
        grad = self.adapter.grad
        self.world.add_up(grad)
        norm = torch.linalg.vector_norm(grad.div_(normaliser)).item()
        if math.isfinite(norm):
            grad.mul_(min(1.0, self.config.max_grad_norm / (norm + 1e-6)))
            state = self.state
            adamw(
                [self.adapter.weights], [grad], [state["exp_avg"]], [state["exp_avg_sq"]], [], [state["step"]],
                lr=self.rate(step), weight_decay=self.config.weight_decay, fused=True, **TORCH_DEFAULTS,
            )  # fmt: skip
            self.adapter.refresh()
        return norm

import torch

from binac_fast.cli.doctor import small_config
from binac_fast.engine.ranks import World
from binac_fast.model.families import describe
from binac_fast.model.lora import Adapter
from binac_fast.model.runtime import Runtime
from binac_fast.runs.settings import make_config
from binac_fast.trainer.optimizer import Optimizer


def test_steps_are_those_of_torchs_adamw_with_clipping_and_warm_up():
    config = make_config({"device": "cpu", "steps": 4, "warmup_steps": 2, "weight_decay": 0.3, "max_grad_norm": 2.0})
    adapter = Adapter(describe(small_config("llama")), Runtime.on("cpu"), 2, 4)
    ours, twin = Optimizer(adapter, 0.01, config, World()), adapter.weights.double().requires_grad_()
    theirs, generator = torch.optim.AdamW([twin], weight_decay=0.3), torch.Generator().manual_seed(0)
    for step, (rate, size) in enumerate([(0.005, 1.0), (0.01, 1e-3), (0.01, 1e-7)], 1):
        adapter.grad.normal_(std=size, generator=generator)
        twin.grad, theirs.param_groups[0]["lr"] = adapter.grad.double() / 3, rate
        torch.nn.utils.clip_grad_norm_(twin, 2.0)
        theirs.step()
        ours.apply(3.0, step)
        torch.testing.assert_close(adapter.weights.double(), twin.detach(), rtol=0, atol=1e-7)

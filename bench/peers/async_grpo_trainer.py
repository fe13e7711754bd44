"""Updates in TRL's AsyncGRPOTrainer, which packs the prefixes that a micro-batch shares into a tree.

Its packing, model, loss and training loop are its own. Its vLLM server and rollout worker are left out.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer, PrinterCallback

from bench.inputs import random_reward
from bench.peers.grpo_trainer import StepObserver, TrlRun, training_arguments
from bench.peers.models import load_base, with_adapters
from bench.timing import now
from bench.workloads import Workload
from binac_fast.types import Example

Varlen = Callable[..., Tensor]
"""Causal attention on (q, k, v, q's starts, k's starts, the longest q, the longest k), as in flash-attn."""


def sdpa_varlen(q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor, k_starts: Tensor, *_: int) -> Tensor:
    """A `Varlen` for any device. A sequence's last query sees its last key."""
    outputs, (q_sizes, k_sizes) = [], (starts.diff().tolist() for starts in (q_starts, k_starts))
    for parts in zip(q.split(q_sizes), k.split(k_sizes), v.split(k_sizes), strict=True):
        queries, keys = len(parts[0]), len(parts[1])
        mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        heads_first = (part.transpose(0, 1)[None] for part in parts)
        outputs.append(F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True)[0].transpose(0, 1))
    return torch.cat(outputs)


def run_async_trl(work: Workload, model: str, examples: Sequence[Example], rows: int, varlen: Varlen | None) -> TrlRun:
    """Every step is on the same examples, in micro-batches of `rows`. `varlen` replaces the Hub's FlashAttention."""
    from datasets import Dataset
    from trl import AsyncGRPOConfig
    from trl.trainer import async_grpo_trainer as trl

    run, samples = TrlRun(), [_sample(example, row // work.rollouts.group) for row, example in enumerate(examples)]
    policy = with_adapters(load_base(work, model, run.notes.append), ["actor"])
    tokenizer = AutoTokenizer.from_pretrained(model)

    class MicroBatches(torch.utils.data.IterableDataset):
        def __iter__(self) -> Iterator[list[Any]]:
            while True:
                for start in range(0, len(samples), rows):
                    tree = trl.TreeRow()
                    for sample in samples[start : start + rows]:
                        tree.add(sample)
                    yield [tree]

    class Trainer(trl.AsyncGRPOTrainer):
        def get_train_dataloader(self) -> Any:
            collate = trl.DataCollatorForRollout(tokenizer.pad_token_id, metrics=self._metrics["train"])
            loader = torch.utils.data.DataLoader(MicroBatches(), collate_fn=collate)
            return self.accelerator.prepare(loader)

        def get_batch_samples(self, *arguments: Any) -> Any:
            observer.start = now(work)  # packing is part of the update
            return super().get_batch_samples(*arguments)

        def _init_lora_sync(self, model: Any) -> bool:
            return True

        def _sync_weight(self) -> None:
            pass

        def _log_step_metrics(self) -> None:
            pass  # this and `log` read the rollout worker's queues

        def log(self, *_: Any, **__: Any) -> None:
            pass

    with TemporaryDirectory() as folder, ExitStack() as stack:
        stack.enter_context(patch.multiple(trl, AsyncVLLMClient=MagicMock(), AsyncRolloutWorker=MagicMock()))
        stack.enter_context(patch.object(trl, "get_peak_flops_per_device", return_value=None))  # it needs CUDA
        if varlen:
            stack.enter_context(patch.object(trl, "_flash_attn", lambda _: _as_flash_attn(varlen)))
        observer = StepObserver(work, policy, run)
        # On policy, score centring adds nothing to the gradient, so the peer is spared its work.
        config = AsyncGRPOConfig(folder, score_centering=False, **training_arguments(work, rows))
        trainer = Trainer(policy, random_reward, config, Dataset.from_dict({"prompt": [""]}), tokenizer, [observer])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return run


def _as_flash_attn(varlen: Varlen) -> SimpleNamespace:
    def attend(q: Tensor, k: Tensor, v: Tensor, softmax_scale: float, window_size: Any, **given: Any) -> Tensor:
        if softmax_scale != q.shape[-1] ** -0.5 or window_size != (-1, -1) or "softcap" in given:
            raise NotImplementedError("only FlashAttention has this model's scale, window and softcap")
        return varlen(q, k, v, *(given[f"{name}_{side}"] for name in ("cu_seqlens", "max_seqlen") for side in "qk"))

    return SimpleNamespace(flash_attn_varlen_func=attend)


def _sample(example: Example, group: int) -> dict[str, Any]:
    """What the trainer reads from its queue of rollouts."""
    reply = example.completion
    ids, prompt = np.array([*reply.context.ids, *reply.ids]), len(reply.context.ids)
    return {
        "input_ids": ids,
        "completion_mask": np.arange(len(ids)) >= prompt,
        "old_log_probs": np.pad(np.array(reply.logp, np.float32), (prompt, 0)),
        "sampling_mask": np.zeros(0, np.int64),
        "sampling_mask_counts": np.zeros_like(ids),
        "sampler_ids": np.zeros((len(ids), 0), np.int64),
        "sampler_log_probs": np.zeros((len(ids), 0), np.float32),
        "advantage": example.reward,
        "group_id": group,
        "metrics": {},
    }

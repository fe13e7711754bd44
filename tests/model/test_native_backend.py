"""The C++ back end: bf16 against transformers + PEFT in fp32, and its one-call decode pass against its own ops."""

import random
from functools import partial

import pytest
import torch

from binac_fast.engine.budgets import Budgets
from binac_fast.engine.engine import ModelEngine
from binac_fast.model.backends import ModelBackend
from binac_fast.model.decoder import Store
from binac_fast.model.loading import Pretrained
from binac_fast.model.lora import Adapter
from binac_fast.model.runtime import Runtime
from binac_kernels import pack_forest, tree_attention
from tests.engine.test_against_transformers import check_against_twin
from tests.engine.test_doctor import op_checks
from tests.kernels.attention_cases import random_sequences
from tests.kernels.test_cpu import instruction_set  # noqa: F401
from tests.tiny import FAMILIES, perturb

DTYPES = ["float32", "bfloat16"]


def load(folder, dtype):
    files, runtime = Pretrained(str(folder)), Runtime.on("cpu", "auto", dtype)
    adapters = [perturb(Adapter(files.spec, runtime, rank=5, alpha=6, seed=seed), seed) for seed in range(2)]
    return files, files.decoder(runtime), adapters


@pytest.mark.parametrize(
    ("family", "scope", "micro_batch_tokens"),
    [("qwen2", "all", 4096), ("gemma2", "reply", 4096), ("gemma3_text", "all", 3)],
)
def test_bf16_log_probs_and_gradients(tiny_model, family, scope, micro_batch_tokens):
    """The limits are those for bf16 on a GPU."""
    files, decoder, adapters = load(tiny_model(family), "bfloat16")
    engine = ModelEngine(decoder, files.chat(), {"actor": adapters[0]}, scope, Budgets(4096, micro_batch_tokens, 64))
    assert check_against_twin(tiny_model(family), engine, 1e-2) < 0.1


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_each_op_in_bf16(tiny_model, family):
    checks = op_checks(Pretrained(str(tiny_model(family))).spec, Runtime.on("cpu", "auto", "bfloat16"), 5)
    assert checks and [check for check in checks if not check.value < 0.01] == []


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_one_call_decodes_as_the_ops_do(tiny_model, family, dtype):
    files, decoder, adapters = load(tiny_model(family), dtype)
    backend, rows, width = decoder.backend, 19, 23
    held = decoder.bank.hold([*adapters, None])
    choices = torch.tensor(held, dtype=torch.int32)[torch.randint(3, (rows,))]
    table = torch.randperm(rows * width, dtype=torch.int32).view(rows, width)
    lengths = torch.randint(1, width + 1, (rows,), dtype=torch.int32)
    table[:3], lengths[:3] = table[0].clone(), torch.tensor([15, 16, 17])  # rows that read what the others write
    tokens, slots = torch.randint(files.spec.vocabulary, (rows,)), table[torch.arange(rows), lengths - 1]
    before = torch.stack([torch.stack(backend.pool(rows * width)) for _ in decoder.layers]).normal_()

    def run(threads):
        torch.set_num_threads(threads)
        pools = before.clone()
        store = Store([tuple(pool) for pool in pools], slots)
        return decoder.decode(tokens, lengths - 1, choices, store, table, lengths, backend.plan(table, lengths)), pools

    results = [run(1), run(3)]
    backend.decode = partial(ModelBackend.decode, backend)
    expected = run(1)
    assert expected[0].dtype == torch.float32 and not torch.equal(expected[1], before)
    assert all(all(map(torch.equal, result, expected)) for result in results)


@torch.no_grad()
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2", "gemma3_text"])
def test_prefill_gives_the_bits_of_decode_however_it_is_cut(tiny_model, family, dtype):
    _, decoder, adapters = load(tiny_model(family), dtype)
    rng, backend = random.Random(1), decoder.backend
    sequences = random_sequences(rng, 6, 30)
    forest = pack_forest(sequences)
    slots = torch.randperm(len(forest))
    choices = torch.tensor(decoder.bank.hold([None, *adapters]), dtype=torch.int32)[forest.positions // 9 % 3]

    def fill_pools(compute, masks):
        pools = torch.stack([torch.stack(backend.pool(len(forest))) for _ in decoder.layers]).fill_(torch.nan)
        logits = torch.empty(len(forest), decoder.spec.vocabulary)
        for live in masks:
            logits[live] = compute(live, Store([tuple(pool) for pool in pools], slots[live]))
        return pools, logits

    def decode(live, store):
        depths, paths = forest.positions[live], [live.nonzero()[:, 0]]
        while len(paths) <= depths[0]:
            paths.insert(0, forest.parents[paths[0]])
        table, lengths = slots[torch.stack(paths, 1)].int(), depths.int() + 1
        return decoder.decode(forest.tokens[live], lengths - 1, choices[live], store, table, lengths, None)

    def prefill(live, store):
        attend = backend.prefill_attention(forest, live, slots, store.pools)
        hidden = decoder(forest.tokens[live], forest.positions[live], attend, choices[live], store=store)
        return backend.head(decoder.head)(hidden)

    expected = fill_pools(decode, [forest.positions == depth for depth in forest.positions.unique()])
    for threads, chunk in ((1, len(forest)), (3, 37)):
        torch.set_num_threads(threads)
        chunks = torch.arange(len(forest)) // chunk
        assert all(map(torch.equal, fill_pools(prefill, [chunks == index for index in chunks.unique()]), expected))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_saved_width_is_what_a_layer_saves(tiny_model, family, dtype):
    files, decoder, adapters = load(tiny_model(family), dtype)
    saved, tokens = {}, torch.zeros(200, dtype=torch.int64)

    def count(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        decoder(tokens, tokens, lambda _, *qkv: tree_attention(*qkv, pack_forest([tokens.tolist()])), adapters[0])
    planned = (
        files.spec.saved_width(0, decoder.runtime) * decoder.runtime.dtype.itemsize * len(tokens) * files.spec.layers
    )
    assert 0.85 < sum(saved.values()) / planned < 1.15

"""`shared_logprobs` against transformers' own forward pass."""

import copy
import math
from functools import partial

import pytest
import torch
from accelerate import cpu_offload
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.utils.checkpoint import checkpoint

from binac_fast import shared_logprobs
from binac_fast.reuse import patches
from tests.reuse.oracle import (
    assert_exact,
    assert_gradients,
    gradients,
    load,
    padded_logprobs,
    random_batch,
    twin,
    upstream,
)
from tests.sweep import models
from tests.tiny import FAMILIES, relative_error, save_model

BATCH = random_batch(0)


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    return model.train()


def greedy(model):
    ids = torch.tensor([[7, 8, 9, 10]])
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options).logits)


def attributes(model):
    return [dict(vars(owner)) for owner in (model.config, *model.modules())]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients_are_those_of_the_padded_rows(tiny_model, family, lora):
    model = load(tiny_model(family), lora)
    oracle, first = twin(model), 10 * list(FAMILIES).index(family) + 5 * lora
    for seed, temperature in enumerate([1.0, 0.6, 1.7, 0.8], first):
        assert_exact(model, random_batch(seed, holes=seed % 2), temperature, oracle=oracle)


@pytest.mark.parametrize("family", ["mistral", "ministral", "smollm3", "granite", "phi3"])
def test_the_variants_windows_ropes_and_multipliers(tiny_model, tmp_path, family):
    folder = save_model(tmp_path, family, rope_parameters=None) if family == "phi3" else tiny_model(family)
    assert_exact(load(folder, lora=True), random_batch(1, holes=True), 0.6)


def test_a_window_that_only_the_mask_has(tmp_path):
    assert_exact(
        load(save_model(tmp_path, "smollm3", use_sliding_window=False, layer_types=["sliding_attention"] * 2)), BATCH
    )


# Scaled logits, a head's bias, sinks, experts, shared keys in a wrapper, narrow values, recurrence and convolution.
@pytest.mark.parametrize("name", ["cohere", "phi", "gpt_oss", "gemma4-moe", "deepseek_v3", "qwen3_5", "lfm2"])
def test_the_general_decoders_models_give_every_weight_its_gradient(name):
    model, ids = models.tiny_model(name), torch.tensor([[*range(10, 19), *range(n, n + 5)] for n in (30, 30, 50)])
    model.set_attn_implementation("eager")
    oracle, ones = copy.deepcopy(model), torch.ones_like(ids)
    if name != "phi":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    logp, expected = shared_logprobs(model.train(), ids, temperature=0.7), padded_logprobs(oracle, ids, ones, ones, 0.7)
    torch.testing.assert_close(list(logp), expected, rtol=0, atol=1e-4)
    (upstream(logp[0]) + upstream(expected[0])).backward()
    for ours, theirs in zip(model.parameters(), oracle.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        ours.requires_grad = theirs.requires_grad = theirs.grad is not None
    assert_gradients(model, oracle)


def test_padding_inside_a_row_takes_no_position_as_in_generate(tiny_model):
    model, ids = load(tiny_model()), torch.tensor([[7, 8, 0, 0, 0, 9, 10]])
    mask = (ids != 0).long()
    logits = twin(model)(ids, mask, position_ids=mask.cumsum(1) - 1).logits[0, [0, 1, 5]]
    logp, _ = shared_logprobs(model, ids.masked_fill(ids == 0, -100), mask)
    torch.testing.assert_close(logp[0, [1, 5, 6]], logits.log_softmax(-1)[[0, 1, 2], [8, 9, 10]].float())
    assert not logp[0, [0, 2, 3, 4]].any()


def test_without_masks_every_token_but_the_first_is_scored(tiny_model):
    model, ids = load(tiny_model()), BATCH[0]
    logp, entropy = shared_logprobs(model, ids.int())
    expected, _ = padded_logprobs(twin(model), ids, torch.ones_like(ids), torch.ones_like(ids))
    assert relative_error(logp, expected) < 1e-5
    assert logp.requires_grad and not entropy.requires_grad


def test_the_model_reads_each_needed_token_once_and_the_head_each_prediction(tiny_model, monkeypatch):
    model, read, predicted, head = load(tiny_model()), [], [], patches.token_logprobs
    shared_logprobs(model, BATCH[0])  # the first call checks the model
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: read.extend(ids[0][0].tolist()))
    monkeypatch.setattr(patches, "token_logprobs", lambda *a: predicted.extend(a[2].tolist()) or head(*a))
    ids = torch.tensor([[0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 0], [1, 2, 3, 6, 7, 8], [9, 9, 9, 9, 9, 9]])
    shared_logprobs(model, ids, ids != 0, (ids > 3) & (ids < 8))
    assert (read, sorted(predicted)) == ([1, 2, 3, 4, 6], [4, 5, 6, 7])


@pytest.mark.parametrize("shape", [(2, 5), (2, 0), (0, 5)])
def test_a_batch_with_nothing_to_score_gives_every_weight_a_zero_gradient(tiny_model, shape):
    model, ids = load(tiny_model()), torch.ones(shape, dtype=torch.int64)
    logp, entropy = shared_logprobs(model, ids, torch.zeros_like(ids))
    logp.sum().backward()
    assert logp.shape == entropy.shape == shape
    assert not any(tensor.any() for tensor in (logp, entropy, *gradients(model)))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"target_modules": ["embed_tokens", "v_proj"]}])
def test_other_forms_of_lora(tiny_model, options):
    assert_exact(load(tiny_model(), True, **options), BATCH)


def test_a_disabled_adapter_gives_the_base_model(tiny_model):
    model = load(tiny_model("gemma2"), lora=True)
    with torch.no_grad(), model.disable_adapter():
        logp, _ = shared_logprobs(model, *BATCH)
    assert not logp.requires_grad
    assert relative_error(logp, padded_logprobs(twin(load(tiny_model("gemma2"))), *BATCH)[0]) < 1e-5
    assert relative_error(logp, shared_logprobs(model, *BATCH)[0]) > 1e-2


@pytest.mark.parametrize(("weights", "autocast"), [("float32", True), ("bfloat16", False), ("bfloat16", True)])
@pytest.mark.parametrize(("family", "lora"), [("qwen3", True), ("gemma2", False)])
def test_in_bf16_it_is_as_accurate_as_transformers(tiny_model, family, lora, weights, autocast):
    model = load(tiny_model(family), lora).to(getattr(torch, weights))
    oracle, stock = twin(model), twin(model).to(model.dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        logps = [shared_logprobs(checkpointed(model, False), *BATCH)[0], padded_logprobs(stock, *BATCH)[0]]
    logps.append(padded_logprobs(oracle, *BATCH)[0])
    sum(map(upstream, logps)).backward()
    flat = [torch.cat([gradient.flatten() for gradient in gradients(each)]) for each in (model, stock, oracle)]
    assert logps[0].dtype == torch.float32
    for ours, theirs, exact in (logps, flat):
        assert relative_error(ours, exact) < 1.5 * relative_error(theirs, exact)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_replay_each_pass_as_it_ran(tiny_model, reentrant, lora):
    """Two forests and a plain pass share one backward pass, and the model generates before it."""
    model = load(tiny_model("gemma2"), lora)
    model.set_attn_implementation("eager")
    oracle, expected, plain = twin(model), greedy(model), torch.tensor([[7, 8, 9]])
    checkpointed(model, reentrant)
    for function, each in ((shared_logprobs, model), (padded_logprobs, oracle)):
        loss = upstream(function(each, *BATCH)[0]) + upstream(each(input_ids=plain).logits)
        loss = loss + upstream(function(each, *random_batch(1))[0])
        if each is model:
            assert torch.equal(greedy(model.eval()), expected)
            model.train()
        loss.backward()
    assert_gradients(model, oracle)


@pytest.mark.parametrize("used_before", [False, True])
@pytest.mark.parametrize("kind", list(wrappers.CheckpointImpl))
def test_torchs_checkpoint_wrapper(tiny_model, kind, used_before):
    model = load(tiny_model("qwen2"))
    if used_before:  # the wrapper then changes the modules' names
        shared_logprobs(model, *BATCH)
    oracle, layers = twin(model), list(model.model.layers)
    wrap = partial(wrappers.checkpoint_wrapper, checkpoint_impl=kind)
    wrappers.apply_activation_checkpointing(model, wrap, layers.__contains__)
    assert_exact(model, BATCH, oracle=oracle)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_an_unknown_checkpoint_fails_and_gives_no_wrong_gradient(tiny_model, attention):
    model = load(tiny_model())
    model.set_attn_implementation(attention)
    layer, forward = model.model.layers[0], model.model.layers[0].forward
    layer.forward = lambda hidden, **keywords: checkpoint(partial(forward, **keywords), hidden, use_reentrant=True)
    logp, _ = shared_logprobs(model, *BATCH)
    with pytest.raises(RuntimeError, match="size"):
        logp.sum().backward()


@pytest.mark.parametrize("failing_call", [None, 1, 2], ids=["success", "in forward", "in backward"])
def test_the_model_is_left_as_it_was(tiny_model, failing_call):
    model = load(tiny_model("gemma2"), lora=True)
    expected, calls, before = greedy(model), [], attributes(model)
    shared_logprobs(model, *BATCH)  # the first call checks the model
    assert attributes(model) == before

    def fail(*_):
        calls.append(None)
        if len(calls) == failing_call:
            raise KeyboardInterrupt

    model.get_base_model().model.layers[1].mlp.register_forward_pre_hook(fail)
    before = attributes(checkpointed(model, reentrant=False))
    try:
        logp, _ = shared_logprobs(model, *BATCH)
        assert attributes(model) == before
        logp.sum().backward()
    except KeyboardInterrupt:
        assert len(calls) == failing_call
    else:
        assert failing_call is None and len(calls) == 2
    assert attributes(model) == before
    assert torch.equal(greedy(model.eval()), expected)


def test_a_compiled_model_runs_as_it_is(tiny_model):
    def backend(*_):
        raise AssertionError("compiled")

    model = load(tiny_model())
    assert_exact(model, BATCH, wrapped=torch.compile(model, backend=backend))


def test_a_compiled_loss_can_call_it(tiny_model):
    model = load(tiny_model())
    loss = torch.compile(lambda: shared_logprobs(model, *BATCH)[0].sum(), backend="eager")
    assert torch.equal(loss(), shared_logprobs(model, *BATCH)[0].sum())


@torch.no_grad()
def test_offloaded_weights(tiny_model):
    model = load(tiny_model())
    logp, _ = shared_logprobs(cpu_offload(copy.deepcopy(model), torch.device("cpu")), *BATCH)
    assert relative_error(logp, padded_logprobs(twin(model), *BATCH)[0]) < 1e-5


def test_a_diverged_model_gives_nan_and_is_not_taken_for_a_patched_one(tiny_model):
    model = load(tiny_model())
    shared_logprobs(model, BATCH[0])
    model.model.norm.weight.data[0] = math.nan
    assert shared_logprobs(model, BATCH[0])[0][:, 1:].isnan().all()


def test_the_first_calls_checks_do_not_repack_a_quantised_layer(tiny_model):
    """On some CPUs, bitsandbytes repacks a Linear4bit in its first pass in eval mode, and later gradients are wrong."""
    model, repacked = load(tiny_model()).train(), []
    layer = model.model.layers[0].mlp.up_proj
    layer.support_avx512bf16_for_cpu = True
    layer.register_forward_pre_hook(lambda m, _: repacked.append(m.support_avx512bf16_for_cpu and not m.training))
    shared_logprobs(model, *BATCH)
    assert len(repacked) > 1 and not any(repacked) and layer.support_avx512bf16_for_cpu

"""Models with recurrent layers, against transformers + PEFT, and against themselves when the cache is short."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn

from binac_fast.engine.budgets import Budgets
from binac_fast.engine.decode import DecodeBatch
from binac_fast.engine.engine import ModelEngine
from binac_fast.engine.request import Request, run_all
from binac_fast.model.loading import Pretrained
from binac_fast.model.lora import Adapter
from binac_fast.model.runtime import Runtime
from binac_fast.types import Example, SamplingParams, Update
from tests import tiny
from tests.sweep import models
from tests.tiny import CHATML, follow_up, perturb, relative_error, sample, score, user

SCOPES = ["reply", "all"]
LAYERS = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
TYPES = {
    "qwen3_5_text": LAYERS | {"linear_value_head_dim": 8},
    "qwen3_5_moe_text": {},
    "qwen3_next": {},
    "lfm2": {"conv_bias": True},
}
OPENING = "0123456789" * 7  # longer than a chunk of the delta rule, and than the least fork
# Siblings, a prompt that forks from theirs late, a later turn, and a prompt that shares only the template.
CONVERSATIONS = [*[user(OPENING + "ab")] * 2, user(OPENING + "?"), follow_up(OPENING + "ab", "12", "Again"), user("7")]
ROOMY = Budgets(2048, 512, 8, snapshots=8)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @cache
    def saved(name):
        folder, model = tmp_path_factory.mktemp(name), models.tiny_model(name, **TYPES[name])
        for key, parameter in model.named_parameters():
            if key.endswith("A_log"):  # otherwise a state would fade within a few tokens, and hide mistakes
                parameter.data.uniform_(-5, -2)
        model.save_pretrained(folder)
        tiny.make_tokenizer(CHATML).save_pretrained(folder)
        return folder

    return saved


@cache
def opened(folder, decoder, device):
    files = Pretrained(str(folder), decoder=decoder)
    return files.decoder(Runtime.on(device, "auto", "float32")), files.chat()


def make_engine(folder, scope, budgets=ROOMY, decoder="general", device="cpu", drafts=0):
    model, chat = opened(folder, decoder, device)
    adapters = {
        name: perturb(Adapter(model.spec, model.runtime, 4, 6, seed=seed), seed, 0.1)
        for seed, name in enumerate(["actor", "critic"])
    }
    return ModelEngine(model, chat, adapters, scope, budgets, draft_tokens=drafts)


class Twin(nn.Module):
    """transformers with PEFT's LoRA layers. PEFT's own aLoRA fails on a shared expert, so a hook starts them late."""

    def __init__(self, folder, adapter, scope):
        super().__init__()
        self.base_model, self.scope = nn.ModuleDict({"model": models.load_stock(folder)}), scope
        targets = [name.partition(".lora_")[0] for name in adapter.tensors()]
        inject_adapter_in_model(LoraConfig(r=adapter.rank, lora_alpha=adapter.alpha, target_modules=targets), self)
        for name, tensor in adapter.tensors().items():
            self.get_parameter(name.replace(".weight", ".default.weight")).data.copy_(tensor)
        for layer in self.modules():
            if isinstance(layer, LoraLayer):
                layer.register_forward_hook(lambda layer, x, out: out.where(self.adapted, layer.base_layer(*x)))

    def forward(self, reply):
        ids = torch.tensor([*reply.context.ids, *reply.ids[:-1]])
        self.adapted = torch.arange(len(ids))[:, None] >= (reply.context.header if self.scope == "reply" else 0)
        return self.base_model.model(input_ids=ids[None]).logits[0, -len(reply.ids) :]


def check_against_twin(folder, engine):
    twin = Twin(folder, engine.adapters["actor"], engine.scope)
    replies = sample(engine, CONVERSATIONS, "actor", 6, 0.8)
    (greedy,) = sample(engine, CONVERSATIONS[3:4], "actor", 6, 0.0)
    assert twin(greedy).argmax(1).tolist() == list(greedy.ids)

    expected = [(twin(reply) / 0.8).log_softmax(1)[range(len(reply.ids)), reply.ids] for reply in replies]
    advantages = [1.0, -0.5, 2.0, 0.7, -1.0]
    for rows in [reply.logp for reply in replies], score(engine, replies, "actor"):
        assert relative_error(np.concatenate(rows), torch.cat(expected)) < 1e-5
    examples = [Example(replace(reply, logp=None), a) for reply, a in zip(replies, advantages, strict=True)]
    engine.backward(Update("actor", examples, 1.0))
    sum(-advantage * logp.sum() for advantage, logp in zip(advantages, expected, strict=True)).backward()
    ours, theirs = engine.adapters["actor"].tensors(grad=True), tiny.twin_grads(twin)
    assert ours.keys() == theirs.keys() and any("in_proj" in name for name in ours)
    assert max(relative_error(ours[name], theirs[name]) for name in ours) < 1e-4


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("name", TYPES)
def test_log_probs_gradients_and_greedy_replies(folders, name, scope):
    engine = make_engine(folders(name), scope, drafts=3)
    check_against_twin(folders(name), engine)
    assert engine.prefilled == 0  # the update began from the sampler's snapshots


@pytest.mark.parametrize(
    ("scope", "decoder", "budgets"),
    [
        ("reply", "general", Budgets(130, 7, 2, snapshots=1)),  # prefills in chunks, and checkpoints every reply
        ("all", "general", Budgets(130, 7, 2, snapshots=1)),
        ("reply", "packed", Budgets(300, 512, 1, snapshots=2)),  # the snapshots limit a micro-batch
    ],
)
def test_tight_budgets_evict_split_and_recompute(folders, scope, decoder, budgets):
    folder = folders("qwen3_5_text")
    check_against_twin(folder, make_engine(folder, scope, budgets, decoder))


def some_requests(engine, rng, count, tokens):
    def request(number):
        context = engine.chat.encode(CONVERSATIONS[rng.integers(len(CONVERSATIONS))])
        if rng.random() < 0.2:  # so that the row starts from a copy of a snapshot, or from nothing
            ids = context.ids[: rng.choice([1, len(context.ids)])]
            context = replace(context, ids=ids, header=len(ids) - 1)
        adapter = [None, *engine.adapters.values()][rng.integers(3)]
        return Request(context, adapter, SamplingParams(int(rng.integers(*tokens))), [number], int(rng.integers(2)))

    return [request(number) for number in range(count)]


def assert_same(requests, expected):
    assert [request.ids for request in requests] == [request.ids for request in expected]
    np.testing.assert_allclose(*(np.concatenate([r.logp for r in rows]) for rows in (requests, expected)), atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_eviction_and_preemption_change_no_reply_or_score(folders, monkeypatch, seed):
    rng, scope, queues = np.random.default_rng(seed), SCOPES[seed % 2], seed < 2
    folder, decoder = folders("qwen3_5_text"), "general" if seed % 3 else "packed"
    roomy = make_engine(folder, scope, decoder=decoder)
    requests = some_requests(roomy, rng, 8, (1, 40))
    expected = run_all(roomy.sampler, [replace(request, ids=[], logp=[]) for request in requests])
    replies = sample(roomy, CONVERSATIONS, None, 3, 1.0)

    engine = make_engine(folder, scope, Budgets(260, 40, 4, snapshots=1), decoder)
    if queues:  # as on a GPU, the next round has advanced the states by the time that a row must give way
        engine.sampler.batches.use_graphs = True
        monkeypatch.setattr(DecodeBatch, "capture", lambda *_: None)
    room, unsent, preempted = engine.cache.state_room, requests.copy(), 0
    while unsent or engine.sampler.busy:
        for request in unsent[:4]:
            engine.sampler.submit(request)
        del unsent[:4]
        engine.sampler.advance()
        running = len(engine.sampler._running)
        engine.sampler.make_room(engine.cache.room + int(rng.random() < 0.5))
        preempted += 0 < len(engine.sampler._running) < running
        reply = replies[rng.integers(len(replies))]
        np.testing.assert_allclose(engine.score([reply], None)[0], reply.logp, atol=1e-4)
    assert_same(requests, expected)
    assert preempted and (engine.cache.room, engine.cache.state_room) == (260, room)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("decoder", ["general", "packed"])
def test_a_queued_graph_goes_on_for_the_rows_that_stay(folders, decoder):
    engine = make_engine(folders("qwen3_5_text"), "reply", decoder=decoder, device="cuda")
    context = engine.chat.encode(user("7"))
    requests = [Request(context, engine.adapters["actor"], SamplingParams(18), [seed]) for seed in range(2)]
    expected = run_all(engine.sampler, [replace(request, ids=[], logp=[]) for request in requests])
    for request in requests:
        engine.sampler.submit(request)
    engine.sampler.advance()
    engine.sampler.make_room(engine.cache.room + 1)
    assert engine.sampler.batches.use_graphs and len(engine.sampler._running) == 1
    run_all(engine.sampler, [])
    assert_same(requests, expected)

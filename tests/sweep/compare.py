"""One model folder through the product's loading path and engine, against transformers + PEFT on whole sequences."""

import re
from dataclasses import dataclass, field, replace

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict

from binac_fast.engine.budgets import Budgets
from binac_fast.engine.engine import ModelEngine
from binac_fast.errors import UserError
from binac_fast.model.loading import Pretrained
from binac_fast.model.lora import Adapter
from binac_fast.model.runtime import Runtime
from binac_fast.types import Example, Update
from tests.sweep.models import load_stock
from tests.sweep.settings import LIMIT
from tests.tiny import follow_up, perturb, relative_error, sample, score, twin_grads, twin_logp, user

TOLERANCE = 1e-4
RANK, ALPHA, REPLY_TOKENS = 4, 6, 4
# Two siblings, and a conversation that parts from them. Each is longer than the tiny models' windows.
SHORT = [*[user("What is the answer?")] * 2, follow_up("What is the answer?", "12", "Again")]
LONG = user("".join(map(str, range(LIMIT // 2 + 10))))
ADVANTAGES = [1.0, -0.5, 2.0, 0.7]


@dataclass
class Outcome:
    refusal: str = ""  # why the model was refused at load
    limit: str = ""  # why the long conversation was refused
    errors: dict = field(default_factory=dict)  # relative, by what was compared

    @property
    def faults(self):
        return {name: error for name, error in self.errors.items() if not error < TOLERANCE}

    @property
    def matches(self):
        return bool(self.errors) and not self.faults


def compare(folder, decoder="general"):
    runtime = Runtime.on("cpu", "auto", "float32")
    try:
        files = Pretrained(str(folder), decoder=decoder)
        model, chat = files.decoder(runtime), files.chat()
    except UserError as error:
        return Outcome(refusal=str(error))
    outcome, adapter = Outcome(), perturb(Adapter(model.spec, runtime, RANK, ALPHA), size=0.1)
    conversations = [*SHORT, LONG]
    try:
        model.require_length(chat.length(LONG) + REPLY_TOKENS)
    except UserError as error:
        outcome.limit, conversations = str(error), SHORT
    stock = load_stock(folder)
    for scope in ("reply", "all"):
        engine = ModelEngine(model, chat, {"actor": adapter}, scope, Budgets(512, 512, 8))
        twin = _twin(stock, adapter, list(chat.header) if scope == "reply" else None)
        outcome.errors |= {f"{name}, scope {scope}": error for name, error in _errors(engine, twin, conversations)}
        stock = twin.unload()
    return outcome


def _twin(stock, adapter, header):
    """PEFT on the modules that the adapter names."""
    tensors = {name: tensor.clone() for name, tensor in adapter.tensors().items()}
    modules = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in tensors}
    config = LoraConfig(
        r=RANK,
        lora_alpha=ALPHA,
        target_modules="|".join(map(re.escape, sorted(modules))),
        task_type="CAUSAL_LM",
        alora_invocation_tokens=header,
    )
    twin = get_peft_model(stock, config).eval()
    assert not set_peft_model_state_dict(twin, tensors).unexpected_keys
    return twin


def _errors(engine, twin, conversations):
    replies = sample(engine, conversations, "actor", REPLY_TOKENS, 0.8)
    expected = [twin_logp(twin, reply) for reply in replies]
    yield "sampled log-probs", relative_error([x for reply in replies for x in reply.logp], torch.cat(expected))
    scored = score(engine, replies, "actor")
    yield "scored log-probs", relative_error([x for row in scored for x in row], torch.cat(expected))

    advantages = ADVANTAGES[: len(replies)]
    examples = [Example(replace(reply, logp=None), a) for reply, a in zip(replies, advantages, strict=True)]
    engine.backward(Update("actor", examples, 1.0))
    sum(-advantage * logp.sum() for advantage, logp in zip(advantages, expected, strict=True)).backward()
    yield "gradients", _gradient_error(engine.adapters["actor"].tensors(grad=True), twin_grads(twin))

    (greedy,) = sample(engine, conversations[-1:], "actor", REPLY_TOKENS, 0.0)
    ids, ends = torch.tensor([greedy.context.ids]), list(engine.chat.stop_ids)
    options = {"max_new_tokens": REPLY_TOKENS, "do_sample": False, "eos_token_id": ends, "forced_eos_token_id": None}
    theirs = twin.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :]
    yield "greedy reply", float(list(greedy.ids) != theirs.tolist())


def _gradient_error(ours, theirs):
    """The worst factor's. One whose true gradient is about 0 is measured against a hundredth of the largest."""
    assert ours.keys() == theirs.keys()
    theirs = {name: torch.zeros_like(ours[name]) if grad is None else grad for name, grad in theirs.items()}
    floor = max(grad.norm() for grad in theirs.values()) / 100
    return float(torch.stack([(ours[n] - grad).norm() / max(grad.norm(), floor) for n, grad in theirs.items()]).max())

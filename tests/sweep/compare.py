"""One model folder through the product's loading path and engine, against its export in transformers + PEFT."""

from dataclasses import dataclass, field, replace

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.pytorch_utils import Conv1D

from binac_fast import shared_logprobs
from binac_fast.engine.budgets import Budgets
from binac_fast.engine.engine import ModelEngine
from binac_fast.errors import UserError
from binac_fast.model.loading import Pretrained
from binac_fast.model.lora import Adapter, adapted_modules
from binac_fast.model.runtime import Runtime
from binac_fast.runs.export import export_adapter, load_peft
from binac_fast.types import Example, Update
from tests.sweep.models import load_stock
from tests.sweep.settings import LIMIT
from tests.tiny import follow_up, perturb, relative_error, sample, score, twin_grads, twin_logp, user

TOLERANCE = 1e-4
RANK, ALPHA, REPLY_TOKENS, TEMPERATURE = 4, 6, 4, 0.8
# Two siblings, and a conversation that parts from them. Each is longer than the tiny models' windows.
SHORT = [*[user("What is the answer?")] * 2, follow_up("What is the answer?", "12", "Again")]
LONG = user("".join(map(str, range(LIMIT // 2 + 10))))
BUDGETS = Budgets(512, LIMIT, 8)  # in scope all, the long conversation is trained with activation checkpointing
ADVANTAGES = [1.0, -0.5, 2.0, 0.7]


@dataclass
class Outcome:
    refusal: str = ""  # why the model was refused at load
    limit: str = ""  # why the long conversation was refused
    frozen: list = field(default_factory=list)  # the linear modules in the adapted layers that get no LoRA
    errors: dict = field(default_factory=dict)  # relative, by what was compared

    @property
    def faults(self):
        return {name: error for name, error in self.errors.items() if not error < TOLERANCE}

    @property
    def matches(self):
        return bool(self.errors) and not self.faults


def compare(folder):
    runtime = Runtime.on("cpu", "auto", "float32")
    try:
        files = Pretrained(str(folder), decoder="general")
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
    layers, adapted = tuple(f"{layer}." for layer in model.spec.layers), adapted_modules(model.spec)
    linears = (name for name, module in stock.named_modules() if isinstance(module, torch.nn.Linear | Conv1D))
    outcome.frozen = [name for name in linears if name.startswith(layers) and name not in adapted]
    for scope in ("reply", "all"):
        engine = ModelEngine(model, chat, {"actor": adapter}, scope, BUDGETS)
        export_adapter(folder / scope, adapter, scope, chat, str(folder))
        twin = load_peft(stock, folder / scope, is_trainable=True).eval()
        outcome.errors |= {f"{name}, scope {scope}": error for name, error in _errors(engine, twin, conversations)}
        stock = twin.unload()
    return outcome


def _errors(engine, twin, conversations):
    replies = sample(engine, conversations, "actor", REPLY_TOKENS, TEMPERATURE)
    expected = [twin_logp(twin, reply) for reply in replies]
    yield "sampled log-probs", relative_error([x for reply in replies for x in reply.logp], torch.cat(expected))
    scored = score(engine, replies, "actor")
    yield "scored log-probs", relative_error([x for row in scored for x in row], torch.cat(expected))

    advantages = ADVANTAGES[: len(replies)]
    examples = [Example(replace(reply, logp=None), a) for reply, a in zip(replies, advantages, strict=True)]
    engine.backward(Update("actor", examples, 1.0))
    sum(-advantage * logp.sum() for advantage, logp in zip(advantages, expected, strict=True)).backward()
    gradients = twin_grads(twin)
    yield "gradients", _gradient_error(engine.adapters["actor"].tensors(grad=True), gradients)

    if engine.scope == "all":
        twin.zero_grad()
        shared = _shared_logp(twin, replies)
        yield "shared_logprobs", relative_error(torch.cat(shared), torch.cat(expected))
        sum(-advantage * logp.sum() for advantage, logp in zip(advantages, shared, strict=True)).backward()
        yield "shared_logprobs' gradients", _gradient_error(twin_grads(twin), gradients)

    (greedy,) = sample(engine, conversations[-1:], "actor", REPLY_TOKENS, 0.0)
    ids, ends = torch.tensor([greedy.context.ids]), list(engine.chat.stop_ids)
    options = {"max_new_tokens": REPLY_TOKENS, "do_sample": False, "eos_token_id": ends, "forced_eos_token_id": None}
    theirs = twin.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :]
    yield "greedy reply", float(list(greedy.ids) != theirs.tolist())


def _shared_logp(twin, replies):
    rows = [torch.tensor([*reply.context.ids, *reply.ids]) for reply in replies]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    logp, _ = shared_logprobs(twin, ids.clamp(min=0), ids >= 0, temperature=TEMPERATURE)
    return [row[-len(reply.ids) :] for row, reply in zip(logp, replies, strict=True)]


def _gradient_error(ours, theirs):
    """The worst factor's. One whose true gradient is about 0 is measured against a hundredth of the largest."""
    assert ours.keys() == theirs.keys()
    ours, theirs = ({name: torch.zeros(()) if g is None else g for name, g in side.items()} for side in (ours, theirs))
    floor = max(grad.norm() for grad in theirs.values()) / 100
    return float(torch.stack([(ours[n] - grad).norm() / max(grad.norm(), floor) for n, grad in theirs.items()]).max())

"""A published model's real weights on both decoders, against transformers: `python -m bench.real_weights MODEL`."""

import argparse
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM, PreTrainedModel

from bench.markdown import markdown
from bench.timing import in_new_process
from binac_fast.engine.budgets import Budgets
from binac_fast.engine.engine import ModelEngine
from binac_fast.engine.request import Request, run_all
from binac_fast.model.chat import ChatFormat, Context
from binac_fast.model.loading import Pretrained
from binac_fast.model.runtime import Runtime
from binac_fast.types import Completion, SamplingParams

QUESTIONS = ("What is 17 times 23?", "Why is the sky blue?", "Write a haiku about rain.")
REPLY_TOKENS = 16
# It is scored after each reply, because the log-probs of a greedy reply are all near 0 and show little.
SEQUEL = " Nine lanterns argue with a tuba."

Rows = list[list[int]]


@dataclass(frozen=True)
class Side:
    replies: Rows  # greedy
    logp: list[float]  # of transformers' replies and their sequels


class _Widened(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _contexts(chat: ChatFormat) -> list[Context]:
    return [chat.encode([{"role": "user", "content": text}]) for text in QUESTIONS]


def _texts(chat: ChatFormat, replies: Rows) -> Rows:
    return [reply + chat.tokenizer.encode(SEQUEL, add_special_tokens=False) for reply in replies]


def _stock(name: str, device: str) -> tuple[PreTrainedModel, ChatFormat]:
    files = Pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(files.source, dtype="auto", attn_implementation="eager")
    return model.requires_grad_(False).to(device), files.chat()


def _scores(model: PreTrainedModel, context: Context, text: list[int]) -> tuple[list[float], list[int]]:
    """Return each token's log-prob, and the likeliest token in its place."""
    ids = torch.tensor([[*context.ids, *text]], device=model.device)
    logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=len(text)).logits[0].float()
    return logits.log_softmax(-1).gather(1, ids[0, -len(text) :, None])[:, 0].tolist(), logits.argmax(-1).tolist()


def _transformers(name: str, device: str) -> Side:
    model, chat = _stock(name, device)
    contexts, ends = _contexts(chat), list(chat.stop_ids)
    width = max(len(context.ids) for context in contexts)
    ids = torch.tensor([[-1] * (width - len(context.ids)) + [*context.ids] for context in contexts], device=device)
    options = {"max_new_tokens": REPLY_TOKENS, "do_sample": False, "repetition_penalty": 1.0, "pad_token_id": 0}
    output = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), eos_token_id=ends, **options)
    replies = []
    for row in output[:, width:].tolist():
        reply = row[: next((count for count, token in enumerate(row, 1) if token in ends), None)]
        replies.append(reply[: chat.stop_length(reply, 0)])
    pairs = zip(contexts, _texts(chat, replies), strict=True)
    return Side(replies, [logp for pair in pairs for logp in _scores(model, *pair)[0]])


def _ours(name: str, decoder: str, runtime: Runtime, their_replies: Rows) -> Side:
    files = Pretrained(name, decoder=decoder)
    chat = files.chat()
    engine = ModelEngine(files.decoder(runtime), chat, {}, "all", Budgets(1024, 1024, len(QUESTIONS)))
    requests = [Request(context, None, SamplingParams(REPLY_TOKENS, 0.0), [0]) for context in _contexts(chat)]
    replies = [list(request.ids) for request in run_all(engine.sampler, requests)]
    pairs = zip(_contexts(chat), _texts(chat, their_replies), strict=True)
    scored = engine.score([Completion([], context, ids, "", None) for context, ids in pairs], None)
    return Side(replies, [logp for row in scored for logp in row])


def _in_fp32(name: str, device: str, sides: list[Side]) -> tuple[list[float], list[int]]:
    """Return the log-probs of the first side's texts, and how many of each side's replies are the greedy ones."""
    model, chat = _stock(name, device)
    for module in list(model.modules()):  # each weight is widened as it is used, so no fp32 copy is held
        for key, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, key, _Widened(), unsafe=True)
    once = cache(lambda context, *text: _scores(model, context, list(text)))

    def scores(side: Side) -> list[tuple[list[float], list[int]]]:
        return [once(context, *text) for context, text in zip(_contexts(chat), _texts(chat, side.replies), strict=True)]

    def greedy(side: Side) -> int:
        return sum(reply == best[: len(reply)] for reply, (_, best) in zip(side.replies, scores(side), strict=True))

    return [logp for row, _ in scores(sides[0]) for logp in row], list(map(greedy, sides))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--decoder", nargs="+", default=["packed", "general"], choices=["packed", "general"])
    parser.add_argument("--dtype", nargs="+", default=["bfloat16"], choices=["bfloat16", "float32"])
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"

    theirs = in_new_process(_transformers, options.model, device)  # a process each, so one model is loaded at a time
    sides = {"transformers, in the weights' dtype": theirs}
    for dtype in options.dtype:
        for decoder in options.decoder:
            runtime = Runtime.on(device, dtype=dtype)
            sides[f"{decoder}, {dtype}"] = in_new_process(_ours, options.model, decoder, runtime, theirs.replies)
    exact, greedy = in_new_process(_in_fp32, options.model, device, list(sides.values()))
    rows = []
    for (name, side), count in zip(sides.items(), greedy, strict=True):
        gaps = (torch.tensor(side.logp) - torch.tensor(exact)).abs()
        rows.append([name, f"{gaps.mean():.2g}", f"{gaps.max():.2g}", f"{count} of {len(QUESTIONS)}"])
    print(f"Against transformers in fp32, over {len(exact)} tokens:\n")
    print(markdown(["Side", "Mean log-prob gap", "Largest gap", "Equal greedy replies"], rows))


if __name__ == "__main__":
    main()

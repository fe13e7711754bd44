"""Greedy replies by transformers and PEFT, and what several tests train on."""

import json

import torch
from transformers import AutoTokenizer

import binac_fast
from tests.tiny import load_base

SYSTEM = {"role": "system", "content": "Be terse."}
ENVIRONMENT = """
from binac_fast.environments import Environment, Outcome

class Echo(Environment):
    @classmethod
    def instructions(cls):
        return "Play."

    def reset(self, problem):
        self.left = int(problem.columns.get("turns", 1))
        if "bad" in problem.messages[-1]["content"]:
            raise ValueError("a bad game")

    def step(self, action):
        self.left -= 1
        return Outcome("Again.", 0.0, not self.left)
"""


def noise(tensor, seed):
    return 0.1 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))


def peft_model(run, adapter="actor"):
    base = json.loads((run / "config.json").read_text())["model"]
    return binac_fast.load_peft(load_base(base), run / "adapters" / adapter), AutoTokenizer.from_pretrained(base)


def greedy(model, tokenizer, messages, tokens):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ends = tokenizer.convert_tokens_to_ids(["<eos>", "<|im_end|>"])
    ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=ends)[0]
    return tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)

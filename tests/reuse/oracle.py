"""Models, batches, and what transformers' padded forward pass gives for them in fp64 with eager attention."""

import copy
import random
import warnings

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from binac_fast import shared_logprobs
from tests.tiny import relative_error


def load(folder, lora=False, **options):
    """With the family's default attention. B is not zero, where an ignored adapter would pass."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if model.config.model_type == "gemma2":
        model.set_attn_implementation("eager")  # the default in transformers 5.17, SDPA, leaves out the softcap
    if not lora:
        return model
    options = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False} | options
    with warnings.catch_warnings(action="ignore"):
        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))


def random_batch(seed, holes=False):
    """Ids, attention mask and loss mask. Rows repeat, end inside one another and branch, and some are empty."""
    rng, rows = random.Random(seed), [[]]
    for _ in range(rng.randint(4, 7)):
        stem = rng.choice(rows)
        rows.append(stem[: rng.randint(0, len(stem))] + rng.choices(range(6, 9), k=rng.randint(0, 12)))
    longest = max(rows, key=len) + rng.choices(range(300), k=9)  # longer than the windows
    rows += [longest, longest, longest[:-3], [*longest[:-2], 5]]
    rng.shuffle(rows)
    width, generator = len(longest) + 4, torch.Generator().manual_seed(seed)
    ids = torch.randint(300, (len(rows), width), generator=generator)
    mask = torch.zeros_like(ids)
    for index, row in enumerate(rows):
        start = rng.randint(0, width - len(row))
        columns = sorted(rng.sample(range(width), len(row))) if holes else list(range(start, start + len(row)))
        ids[index, columns], mask[index, columns] = torch.tensor(row, dtype=torch.int64), 1
    return ids, mask, torch.rand(ids.shape, generator=generator) < 0.7


def twin(model):
    model = copy.deepcopy(model).double().eval()
    model.set_attn_implementation("eager")
    for module in model.modules():
        if hasattr(module, "o_proj"):
            module.register_forward_pre_hook(_finite_mask, with_kwargs=True)
    return model


def _finite_mask(module, arguments, keywords):
    """Eager attention takes its softmax in fp32. There fp64's mask is -inf, and padding that sees nothing gives NaN."""
    return arguments, keywords | {"attention_mask": keywords["attention_mask"].clamp(min=-1e30)}


def padded_logprobs(model, ids, mask, loss_mask, temperature=1.0):
    """The padding inside a row is moved to its left; that at its ends stays."""
    inside = mask.flip(1).cumsum(1).flip(1) > 0
    order = (mask + 2 * ~inside).argsort(dim=1, stable=True)
    ids, mask, loss_mask = (tensor.gather(1, order) for tensor in (ids, mask, loss_mask))
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits
    every = (logits[:, :-1] / temperature).log_softmax(-1)
    scored = (mask[:, :-1] * mask[:, 1:] * loss_mask[:, 1:]).bool()
    scores = every.gather(2, ids[:, 1:, None])[..., 0], -(every.exp() * every).sum(-1).detach()
    return [torch.nn.functional.pad(x.where(scored, 0), (1, 0)).gather(1, order.argsort(1)) for x in scores]


def upstream(logp):
    """Weights of both signs that differ between equal rows."""
    return (logp * torch.randn(logp.shape, generator=torch.Generator().manual_seed(1))).sum()


def gradients(model):
    return [weight.grad for weight in model.parameters() if weight.requires_grad]


def assert_gradients(model, oracle):
    ours, theirs = gradients(model), gradients(oracle)
    floor = 1e-3 * max(gradient.norm() for gradient in theirs)  # a key's bias has next to no gradient
    for mine, expected in zip(ours, theirs, strict=True):
        assert (mine - expected).norm() <= 1e-4 * max(expected.norm(), floor)


def assert_exact(model, batch, temperature=1.0, wrapped=None, oracle=None):
    oracle = oracle or twin(model)
    model.zero_grad()
    oracle.zero_grad()
    ours = shared_logprobs(model if wrapped is None else wrapped, *batch, temperature=temperature)
    theirs = padded_logprobs(oracle, *batch, temperature)
    for mine, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine, expected.float(), rtol=0, atol=1e-4)
        assert relative_error(mine, expected) < 1e-5
    upstream(ours[0]).backward()
    upstream(theirs[0]).backward()
    assert_gradients(model, oracle)

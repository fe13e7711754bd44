"""What every side is given: the model's files, the prompts, the rewards and the adapters' weights."""

import os
import random
import zlib
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from bench.sheet import Sheet
from bench.workloads import Workload
from binac_fast.errors import UserError
from binac_fast.model.families import describe
from binac_fast.model.loading import Pretrained, RandomWeights, locate
from binac_fast.model.lora import Adapter
from binac_fast.problem import Messages
from binac_fast.tasks import TaskOptions, load_task, pose
from binac_kernels import pack_forest

CONTROLS = ["<end>", "<user>", "<assistant>"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
GSM8K_WORDS = 45  # in a question, on average


def model_files(work: Workload, folder: Path, tokenizer: Any = None) -> str:
    """The Hub id or folder that every side loads. A random model is written to `folder`."""
    if isinstance(work.model, str):
        return locate(work.model)
    config = AutoConfig.for_model(**work.model, eos_token_id=0, pad_token_id=0, bos_token_id=None)
    config.architectures, config.dtype = ["GemmaForCausalLM"], torch.bfloat16
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in AutoModelForCausalLM.from_config(config).named_parameters()}
    source = RandomWeights(describe(config), work.device)
    weights = {name: source.read(name, *shape).cpu() for name, shape in shapes.items()}
    weights["model.embed_tokens.weight"] /= 4  # or the tied head repeats each token, and siblings come out alike
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config.save_pretrained(folder)
    (tokenizer or _word_tokenizer(config.vocab_size)).save_pretrained(folder)
    return str(folder)


def _word_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Token n is the word wn, so a text has the same length however often it is decoded and encoded."""
    names = [*CONTROLS, *(f"w{index}" for index in range(len(CONTROLS), size))]
    core = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, unk_token=names[-1]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(CONTROLS)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=TEMPLATE)


def words(count: int, seed: int) -> str:
    """A text of `count` tokens for the random model."""
    return " ".join(f"w{index}" for index in random.Random(seed).choices(range(len(CONTROLS), 200), k=count))


def random_prompts(count: int, tokens: int) -> list[Messages]:
    return [[{"role": "user", "content": words(tokens - len(CONTROLS), seed)}] for seed in range(count)]


def prompts(sheet: Sheet, model: str, count: int | None = None) -> tuple[list[Messages], int]:
    """One conversation a problem, and their tokens with a shared prefix counted once."""
    sizes = sheet.work.rollouts
    if sizes.prompt is None:
        source, conversations = _gsm8k(count or sizes.problems)
    else:
        source, conversations = "random words", random_prompts(count or sizes.problems, sizes.prompt)
    chat = Pretrained(model).chat()
    ids = [chat.encode(messages).ids for messages in conversations]
    lengths = ", ".join(map(str, sorted({len(row) for row in ids})))
    sheet.note(f"prompts: {source}, of {lengths} tokens")
    return conversations, len(pack_forest(ids))


def texts(sheet: Sheet, count: int) -> list[str]:
    """Of the kind that the workload's tokenizer is made for."""
    if sheet.work.rollouts.prompt is not None:
        return [words(GSM8K_WORDS, seed) for seed in range(count)]
    source, conversations = _gsm8k(count)
    sheet.note(f"text: {source}")
    return [messages[-1]["content"] for messages in conversations]


def _gsm8k(count: int) -> tuple[str, list[Messages]]:
    folder = os.environ.get("BINAC_TEST_DATA")
    try:
        task = load_task("gsm8k", TaskOptions(data=folder and f"{folder}/gsm8k/train.jsonl", eval_size=0))
    except UserError:
        if folder:
            raise
        vocabulary = "she buys sells each day apples for dollars and has more than twice how many left".split()  # noqa: SIM905
        questions = (" ".join(random.Random(seed).choices(vocabulary, k=GSM8K_WORDS)) for seed in range(count))
        return "synthetic, since GSM8K could not be read", [pose("gsm8k", text).messages for text in questions]
    source = "GSM8K from " + ("BINAC_TEST_DATA" if folder else "the Hub")
    return source, [problem.messages for problem in islice(task.train, count)]


def random_reward(completion_ids: Sequence[Sequence[int]], **_: object) -> list[float]:
    """A hash of the reply: no group ties, and a reply earns the same on every side."""
    return [zlib.crc32(repr(list(ids)).encode()) / 2**32 for ids in completion_ids]


def randomise(adapter: Adapter, name: str) -> Adapter:
    """B starts at zero, where A has no gradient and an ignored adapter would agree with anything."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    for key, tensor in adapter.views().items():
        if "lora_B" in key:
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.005)
    adapter.refresh()
    return adapter

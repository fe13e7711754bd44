"""Remembered turns give the ids of the whole text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from binac_fast.model import tokens
from binac_fast.model.chat import ChatFormat
from binac_fast.model.tokens import TokenCache
from tests.tiny import CHATML, make_tokenizer

ADDED = [
    AddedToken("<s>", normalized=False),
    AddedToken("<right>", rstrip=True, normalized=False),
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("word", single_word=True, normalized=False),
    AddedToken("<norm>", normalized=True),
    AddedToken("[in]", normalized=False),
    AddedToken("a[in]", normalized=False),
    AddedToken("<[in]", normalized=False),
]


def build(**parts):
    core = Tokenizer(models.BPE(unk_token="?"))
    for name, part in parts.items():
        setattr(core, name, part)
    trainer = trainers.BpeTrainer(special_tokens=["?"], show_progress=False)
    core.train_from_iterator(["a ab  b\n\nab a word <>[]"], trainer)
    core.add_tokens(ADDED)
    return PreTrainedTokenizerFast(tokenizer_object=core)


KINDS = {
    "byte level": build(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "space before the first": build(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "space before each": build(normalizer=normalizers.Prepend("a")),
}
TEXTS = st.lists(st.sampled_from(["a", "b", " ", "\n", "<", *(token.content for token in ADDED)])).map("".join)


@pytest.mark.parametrize("kind", KINDS)
@given(texts=st.lists(TEXTS, max_size=3))
def test_ids_are_the_tokenizers_own(kind, texts):
    tokenizer = KINDS[kind]
    cache = TokenCache(tokenizer, tokenizer.added_tokens_decoder)
    for text in texts * 2:
        assert list(cache.ids([text])) == tokenizer.encode(text, add_special_tokens=False)


def test_a_turn_is_tokenised_once_until_it_is_forgotten(monkeypatch):
    seen, batch = [], TokenCache.batch
    monkeypatch.setattr(TokenCache, "batch", lambda cache, texts: seen.extend(texts) or batch(cache, texts))
    monkeypatch.setattr(tokens, "REMEMBERED_CHARACTERS", 10)
    cache = TokenCache(KINDS["byte level"], KINDS["byte level"].added_tokens_decoder)
    for text in ("<s>a", "<s>a<s>b", "<s>a<s>ab", "<s>b"):
        cache.ids([text])
    assert seen == ["<s>a", "<s>b", "<s>ab", "<s>b"]


def test_batched_lengths_and_changed_messages():
    chat, messages = ChatFormat(make_tokenizer(CHATML)), [{"role": "user", "content": "One."}]
    first = chat.encode(messages)
    messages[0]["content"] = "One <eos> more."
    assert chat.encode(messages) != first
    conversations = [messages, [{"role": "user", "content": "Two.", "prefill": "So"}]] * 130
    assert chat.lengths(conversations) == list(map(chat.length, conversations))


def test_a_reply_is_measured_as_its_turn(monkeypatch):
    chat, seen, batch = ChatFormat(make_tokenizer(CHATML)), [], TokenCache.batch
    monkeypatch.setattr(TokenCache, "batch", lambda cache, texts: seen.extend(texts) or batch(cache, texts))
    reply, question = "One and two and three.", {"role": "user", "content": "Q"}
    assert chat.shorten_reply(reply, 50) == reply
    chat.encode([question, {"role": "assistant", "content": reply}, question])
    assert sum(reply in text for text in seen) == 1
    for text in (reply, "<|im_end|>" * 3):
        assert chat.shorten_reply(text, 4) == chat.shorten(text, 4) != text

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binac_fast.errors import UserError
from binac_fast.model.chat import ChatFormat
from tests.tiny import CHATML, CONTROLS, STRICT, follow_up, make_tokenizer, user

CHATS = {name: ChatFormat(make_tokenizer(t)) for name, t in [("chatml", CHATML), ("strict", STRICT), ("plain", None)]}
TEXT = st.lists(st.sampled_from([*CONTROLS, "a", " b", "\n", "é", "<", "\U000f0000", "{{ 1 }}"])).map("".join)


@pytest.mark.parametrize("name", CHATS)
def test_a_context_is_what_the_template_gives_a_user(name):
    chat, messages = CHATS[name], follow_up("What is it?", "It is 12.", "Again")
    context = chat.encode(messages)
    assert list(context.ids) == chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    header = {"chatml": "<|im_start|>assistant\n", "strict": "<start_of_turn>model\n", "plain": "Assistant:"}[name]
    assert list(context.ids[context.header :]) == chat.tokenizer.encode(header, add_special_tokens=False)
    assert context.ids.count(chat.tokenizer.bos_token_id) == (name != "chatml")


@settings(max_examples=60)
@given(text=TEXT, name=st.sampled_from(list(CHATS)))
def test_a_control_tokens_spelling_stays_text(text, name):
    chat = CHATS[name]
    tame, wild = (chat.encode(follow_up(f"({t})", f"({t})", f"({t})")).ids for t in ("", text))
    assert [i for i in wild if i < len(CONTROLS)] == [i for i in tame if i < len(CONTROLS)]
    assert chat.tokenizer.decode(wild).count(f"({text})") == 3


@settings(max_examples=60)
@given(text=TEXT, limit=st.integers(1, 20))
def test_shortening_keeps_a_start_that_fits(text, limit):
    chat = CHATS["chatml"]
    short = chat.shorten(text, limit)
    assert text.startswith(short)
    assert chat.length(short) <= limit
    assert short == text or chat.length(text) > limit


def test_stop_ids_come_from_the_generation_config_and_the_template():
    tokenizer = make_tokenizer(STRICT)
    assert ChatFormat(tokenizer, [77]).stop_ids == (0, CONTROLS.index("<end_of_turn>"), 77)
    assert CHATS["plain"].stop_ids == (0,)


def test_the_plain_format_ends_a_reply_at_the_next_turn():
    chat = CHATS["plain"]
    ids = chat.tokenizer.encode(" It is 12.\n\nUser: And more", add_special_tokens=False)
    assert chat.decode(ids) == "It is 12."
    assert chat.tokenizer.decode(ids[: chat.stop_length(ids, 0)]) == " It is 12.\n\nUser:"


def test_a_template_without_a_system_turn_gets_it_in_the_first_user_turn():
    chat = CHATS["strict"]
    assert chat.encode([{"role": "system", "content": "Be brief."}, *user("Hi")]) == chat.encode(
        user("Be brief.\n\nHi")
    )
    with pytest.raises(UserError, match="refuses the turns user, user: roles must alternate"):
        chat.encode(user("a") + user("b"))


def test_the_date_and_thinking_are_pinned():
    template = "{{ date_string or strftime_now('%d %b %Y') }} {{ enable_thinking }}" + CHATML
    default, thinking = (ChatFormat(make_tokenizer(template), (), given) for given in ({}, {"enable_thinking": True}))
    assert default.tokenizer.decode(default.encode(user("a")).ids).startswith("26 Jul 2024 False")
    assert thinking.tokenizer.decode(thinking.encode(user("a")).ids).startswith("26 Jul 2024 True")


def test_a_lone_surrogate_becomes_the_replacement_character():
    chat = CHATS["chatml"]
    assert chat.encode(user("a\ud83d")) == chat.encode(user("a\ufffd"))

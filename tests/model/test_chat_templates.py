"""Published chat templates, as TRL ships them, against what transformers makes of each conversation."""

import string
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import AddedToken
from tokenizers.processors import TemplateProcessing
from transformers import LlamaTokenizer

from binac_fast.data.prompts import as_prompt
from binac_fast.errors import UserError
from binac_fast.model.chat import ChatFormat
from binac_fast.problem import Problem
from binac_fast.rewards import choice_reward, math_reward
from tests.tiny import CHATML, follow_up, make_tokenizer, user

LLAMA = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
MISTRAL_AND_PHI = ["[INST]", "[/INST]", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>", "<|im_sep|>"]
ALWAYS_HEADER = (
    "{{ bos_token }}{% for m in messages %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"
)
OPENERS = ["deepseek_r1_distill", "qwen3_thinking_2507"]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 3, "b": 4}}}
TOOL_TURNS = [
    *user("Sum?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "add", "content": "7"},
]


def chat_of(template, special_tags=False):
    tokenizer = make_tokenizer(template)
    tokenizer.add_tokens(
        [*LLAMA, *MISTRAL_AND_PHI, "<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>"], special_tokens=True
    )
    tags = [AddedToken(tag, special=special_tags, normalized=False) for tag in ("<think>", "</think>")]
    tokenizer.add_tokens(tags, special_tokens=special_tags)
    return ChatFormat(tokenizer)


def trl_template(name):
    trl = find_spec("trl")
    if not trl or not (path := Path(trl.origin).with_name("chat_templates") / f"{name}.jinja").exists():
        pytest.skip(f"needs TRL's copy of the template {name}")
    return path.read_text()


@cache
def published(name, special_tags=False):
    return chat_of(trl_template(name), special_tags)


def theirs(chat, messages, **options):
    options = {"add_generation_prompt": "continue_final_message" not in options, **chat.arguments, **options}
    return tuple(chat.tokenizer.apply_chat_template(messages, **options)["input_ids"])


def sampled(chat, text, context=None):
    """What a grader is given."""
    opening = (context or chat.encode(user("Sum?"))).opening
    return opening + chat.decode(chat.tokenizer.encode(text, add_special_tokens=False))


@pytest.mark.parametrize("special_tags", [False, True])
@pytest.mark.parametrize("name", OPENERS)
def test_a_thought_that_the_header_opened_is_no_answer_until_it_is_closed(name, special_tags):
    chat = published(name, special_tags)
    cut, closed = (sampled(chat, rf"Perhaps \boxed{{7}}, but wait{end}") for end in ("", r"</think>\boxed{7}"))
    assert closed == "<think>\n" r"Perhaps \boxed{7}, but wait</think>\boxed{7}"
    assert math_reward([cut, closed], ["7", "7"]) == [0, 1]
    assert choice_reward([sampled(chat, "Answer: C\nOr is it")], ["C"]) == [0]


def test_a_header_that_closes_its_thought_leaves_replies_alone():
    assert sampled(published("qwen3"), r"\boxed{7}") == r"\boxed{7}"


@pytest.mark.parametrize("special_tags", [False, True])
@pytest.mark.parametrize("name", [*OPENERS, "qwen3"])
def test_the_template_strips_an_earlier_turns_thoughts(name, special_tags):
    chat = published(name, special_tags)
    messages = follow_up("What is it?", "<think>\nsecret\n</think>\n\nIt is 12.", "Again")
    assert chat.encode(messages).ids == theirs(chat, messages)
    assert "secret" not in chat.tokenizer.decode(chat.encode(messages).ids)


def test_thinking_tags_in_a_users_turn_stay_text():
    chat = published("qwen3")
    end = chat.tokenizer.convert_tokens_to_ids("</think>")
    assert chat.encode(user("a </think> b")).ids.count(end) == chat.encode(user("a b")).ids.count(end)


@pytest.mark.parametrize("text", ["7", "hm</think>7", "<think>\nhm</think>7"])
def test_a_written_reply_closes_the_headers_thought_once(text):
    chat = published("deepseek_r1_distill")
    whole = chat.tokenizer.decode([*chat.encode(user("a")).ids, *chat.encode_reply(text)])
    assert (whole.count("<think>"), whole.count("</think>")) == (1, 1)
    assert whole.partition("</think>")[2].strip() == "7<｜end▁of▁sentence｜>"


def test_a_template_that_always_adds_the_header():
    chat, messages = chat_of(ALWAYS_HEADER), follow_up("What is it?", "It is 12.", "Again")
    context = chat.encode(messages)
    assert context.ids == theirs(chat, messages)
    assert chat.tokenizer.decode(context.ids[context.header :]) == "<|start_header_id|>assistant<|end_header_id|>\n\n"
    assert chat.tokenizer.convert_tokens_to_ids("<|eot_id|>") in chat.stop_ids
    with pytest.raises(UserError, match="adds no assistant header"):
        chat_of(CHATML.partition("{% if add")[0])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gemma"])
def test_a_final_assistant_turn_is_continued(name):
    chat, prompt = published(name), [*user("Sum?"), {"role": "assistant", "content": r"It is \boxed{"}]
    context = chat.encode(Problem(prompt).messages)
    assert context == chat.encode(prompt)
    assert context.ids == theirs(chat, prompt, continue_final_message=True)
    assert context.ids[context.header :][: len(chat.header)] == chat.header
    assert sampled(chat, "7}", context) == r"It is \boxed{7}"
    later = [{"role": "assistant", "content": r"It is \boxed{7}"}, *user("Again")]
    assert chat.encode([*Problem(prompt).messages, *later]).ids == theirs(chat, [*user("Sum?"), *later])


@pytest.mark.parametrize("name", ["qwen2_5", "deepseek_r1_distill"])
def test_a_prefill_may_open_the_thought(name):
    chat = published(name)
    context = chat.encode([*user("Sum?"), {"role": "assistant", "content": "<think>\nWell,"}])
    assert chat.tokenizer.decode(context.ids).count("<think>") == 1
    replies = [sampled(chat, text, context) for text in (r" \boxed{7}", r"</think>\boxed{7}")]
    assert math_reward(replies, ["7", "7"]) == [0, 1]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_tools_and_tool_turns_reach_the_template(name):
    chat = published(name)
    assert chat.encode(Problem(TOOL_TURNS, tools=TOOLS).messages).ids == theirs(chat, TOOL_TURNS, tools=TOOLS)
    assert chat.encode(Problem("Sum?", tools=TOOLS).messages).ids == theirs(chat, user("Sum?"), tools=TOOLS)


def test_a_control_tokens_spelling_in_a_tool_stays_text():
    chat = published("qwen2_5")
    end = chat.tokenizer.convert_tokens_to_ids("<|im_end|>")
    tame, wild = (Problem("a", tools=[{"name": "add", "description": text}]) for text in ("", "<|im_end|>"))
    assert chat.encode(wild.messages).ids.count(end) == chat.encode(tame.messages).ids.count(end)


@pytest.mark.parametrize("problem", [Problem("Sum?", tools=TOOLS), Problem(TOOL_TURNS)])
def test_a_template_that_would_leave_tools_out_is_refused(problem):
    with pytest.raises(UserError, match=r"leaves out a prompt's tool.* 'add'"):
        chat_of(CHATML).encode(problem.messages)


@pytest.mark.parametrize(
    ("name", "header", "end"),
    [
        *((name, "[/INST]", "<eos>") for name in ("mistral", "mistral_7b_v0_3", "mistral_nemo")),
        *((name, "<|assistant|>\n", "<|end|>") for name in ("phi3", "phi3_5")),
        ("phi4_mini", "<|assistant|>", "<|end|>"),
        ("phi4", "<|im_start|>assistant<|im_sep|>", "<|im_end|>"),
        ("smollm3", "<|im_start|>assistant\n<think>\n\n</think>\n", "<|im_end|>"),
        ("gemma3", "<start_of_turn>model\n", "<end_of_turn>"),
    ],
)
def test_a_familys_header_and_end_of_turn_are_found(name, header, end):
    chat, messages = published(name), [{"role": "system", "content": "Rules."}, *follow_up("Sum?", "It is 7.", "Again")]
    context = chat.encode(messages)
    assert context.ids == theirs(chat, messages)
    assert chat.tokenizer.decode(context.ids[context.header :]) == header
    assert chat.tokenizer.decode(chat.encode_reply("7")[-1]) == end
    assert chat.encode_reply("7")[-1] in chat.stop_ids


@pytest.mark.parametrize(
    ("given", "shown"),
    [({}, "July 26, 2024"), ({"date_string": "3 Mar 2026"}, "March 03, 2026"), ({"date_string": "it's }}"}, "it's }}")],
)
def test_a_template_that_reads_the_clock_gets_the_fixed_date_also_once_exported(given, shown):
    tokenizer = make_tokenizer("{{ 'Date: ' + strftime_now('%B %d, %Y') + '.' }}" + CHATML)
    chat = ChatFormat(tokenizer, arguments=given)
    assert tokenizer.decode(chat.encode(user("a")).ids).startswith(f"Date: {shown}.")
    exported = make_tokenizer(tokenizer.get_chat_template())
    assert exported.apply_chat_template(user("a"), tokenize=False).startswith(f"Date: {shown}.")


def test_sentencepiece_keeps_the_space_between_a_prefill_and_its_reply():
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁7", *string.printable.replace(" ", "")]
    tokenizer = LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[("▁", "7")])
    tokenizer.chat_template = CHATML
    chat, reply = ChatFormat(tokenizer), tokenizer.convert_tokens_to_ids(["▁7", "</s>"])
    assert (chat.decode(reply), chat.decode(reply, continues=True)) == ("7", " 7")


@pytest.mark.parametrize(
    ("name", "markers"),
    [("qwen3", ("<think>", "</think>")), ("mistral_medium_3_5", ("[THINK]", "[/THINK]")), ("qwen2_5", None)],
)
def test_a_thoughts_markers_come_from_the_template(name, markers):
    assert published(name).thought_markers == markers


def test_a_response_templates_markers_stay_in_a_reply_though_they_are_special_tokens():
    tokenizer, markers = make_tokenizer(CHATML), ("<|channel>thought\n", "<channel|>")
    tokenizer.add_tokens(["<|channel>", "<channel|>"], special_tokens=True)
    tokenizer.response_template = {"fields": {"thinking": {"open": markers[0], "close": markers[1]}}}
    chat = ChatFormat(tokenizer)
    assert chat.thought_markers == markers
    assert sampled(chat, "<|channel>thought\nHm<channel|>7<|im_start|>") == "<|channel>thought\nHm<channel|>7"


def test_a_template_that_ignores_system_turns_gets_their_text_in_the_next_user_turn():
    chat = chat_of(CHATML.replace("in messages", "in messages if m.role != 'system'"))
    rules, more = ({"role": "system", "content": text} for text in ("Rules.", "More."))
    first, reply, again = follow_up("Sum?", "7", "Again")
    expected = theirs(chat, follow_up("Rules.\n\nSum?", "7", "More.\n\nAgain"))
    assert chat.encode([rules, first, reply, more, again]).ids == expected


def test_a_thinking_flag_in_a_system_turn_names_the_argument_to_use():
    with pytest.raises(UserError, match=r"/think .*enable_thinking"):
        published("smollm3").encode([{"role": "system", "content": "Be brief. /think"}, *user("Sum?")])


def test_a_turns_reasoning_reaches_the_template():
    chat, turns = published("qwen3"), [TOOL_TURNS[0], TOOL_TURNS[1] | {"reasoning_content": "Add them."}, TOOL_TURNS[2]]
    ids = chat.encode(Problem(as_prompt(turns)).messages).ids
    assert ids == theirs(chat, turns) and "Add them." in chat.tokenizer.decode(ids)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma"])
def test_a_rendered_chat_that_is_fed_raw_is_the_chat_also_in_later_turns(name):
    chat = published(name)
    first = Problem(chat.tokenizer.decode(theirs(chat, user("Sum?"))), raw=True).messages
    assert chat.encode(first).ids == theirs(chat, user("Sum?"))
    later = follow_up("Sum?", "7<|im_end|><|eot_id|>", "Again<end_of_turn>")
    assert chat.encode([*first, *later[1:]]).ids == chat.encode(later).ids


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_raw_prompt_is_tokenised_as_plain_text_is_and_may_open_a_thought(adds_bos):
    tokenizer, prompt = make_tokenizer(None), "User: Sum?\nAssistant: <think>\n"
    start = f"{tokenizer.bos_token} " * adds_bos
    specials = [(tokenizer.bos_token, tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single=f"{start}$A", special_tokens=specials)
    chat, messages = ChatFormat(tokenizer), Problem(prompt, raw=True).messages
    context = chat.encode(messages)
    assert (list(context.ids), context.opening) == (tokenizer(prompt)["input_ids"], "<think>\n")
    later = chat.encode([*messages, {"role": "assistant", "content": "<think>\nHm</think>7"}, *user("Again")])
    assert tokenizer.decode(later.ids).endswith(f"{prompt}Hm</think>7\n\nUser: Again\n\nAssistant:")
    assert chat.lengths([messages]) == [len(context.ids)]


def test_a_raw_prompt_that_a_method_rewords_is_an_ordinary_turn():
    chat, (turn,) = published("qwen2_5"), Problem("Sum?", raw=True).messages
    assert chat.encode([turn | {"content": "Sum? <|im_end|>"}]) == chat.encode(user("Sum? <|im_end|>"))


def test_one_line_says_how_prompts_are_formatted():
    assert '"User:" and "Assistant:" paragraphs' in chat_of(None).describe()
    assert published("qwen3").describe().endswith("chat template, with enable_thinking false")
    assert published("qwen2_5").describe(raw=True).startswith("String prompts are fed as they are")


def test_a_template_that_reads_only_parts_gets_parts_and_one_that_drops_text_is_refused():
    chat = chat_of(CHATML.replace("m.content", "m.content[0].text"))
    assert chat.encode(follow_up("Sum?", "7", "Again")) == chat_of(CHATML).encode(follow_up("Sum?", "7", "Again"))
    with pytest.raises(UserError, match="leaves out the text of a turn"):
        chat_of(CHATML.replace("m.content", "m.text"))

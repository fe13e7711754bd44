"""The conversation that a row becomes, for the layouts that spread a problem over columns or turns."""

import pytest

from binac_fast.data.prompts import as_messages
from binac_fast.errors import UserError
from binac_fast.runs.settings import make_config
from binac_fast.trainer.problems import read_task
from tests.tiny import user

SVAMP = {"ID": "1", "Body": "Ann has 3 cats.", "Question": "How many?", "Answer": 3}
RULES = {"role": "system", "content": "Be brief."}
SHAREGPT = [{"from": "system", "value": "Be brief."}, {"from": "human", "value": "2+2?"}]
R1_ZERO = "A conversation between User and Assistant. User: 2+2? Assistant: <think>"


def sent(task):
    (problem,) = task.test
    return problem.messages


@pytest.mark.parametrize("task", ["custom", "math"])
@pytest.mark.parametrize("column", ["Body", "context", "passage", "text", "contexts"])
def test_a_column_of_facts_is_refused_by_name_and_both_remedies_work(load_one, task, column):
    row = {column if name == "Body" else name: value for name, value in SVAMP.items()}
    with pytest.raises(UserError, match=rf"line 1: the column '{column}' .*--column prompt={column}\+Question,"):
        load_one(task, [row])
    for prompt, text in ((f"{column}+question", "Ann has 3 cats.\n\nHow many?"), ("Question", "How many?")):
        assert sent(load_one(task, [row], columns={"prompt": prompt}))[0]["content"].startswith(text)


@pytest.mark.parametrize("context", [None, "", "Ann has\n3 cats.", ["Ann has", "3 cats."]])
@pytest.mark.parametrize("prompt", ["Ann has\n3 cats. How many?", user("Ann has\n3 cats. How many?")])
def test_a_column_that_adds_nothing_to_the_prompt_is_no_fault(load_one, prompt, context):
    task = load_one("custom", [{"prompt": prompt, "context": context, "answer": 3}])
    assert sent(task) == user("Ann has\n3 cats. How many?")


def test_choices_are_not_left_out_and_a_passage_can_join_them(load_one):
    row = {"question": "Which?", "choices": ["red", "blue"], "answer": "A"}
    with pytest.raises(UserError, match=r"'choices' .*--task choice"):
        load_one("custom", [row])
    task = load_one("choice", [row | {"passage": ["One.", "Two."]}], columns={"prompt": "passage+question"})
    assert sent(task)[0]["content"].startswith("One.\n\nTwo.\n\nWhich?\n\nA. red")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("Body+Typo", "no such column"),
        ("Body+Answer", "both the prompt and the answer"),
        ("Body+meta", "line 1: the meta"),
    ],
)
def test_a_bad_join_is_refused(load_one, prompt, message):
    with pytest.raises(UserError, match=message):
        load_one("custom", [SVAMP | {"meta": {"a": 1}}], columns={"prompt": prompt})


@pytest.mark.parametrize(("given", "text"), [("2 and 2", "Add.\n\n2 and 2"), ("", "Add.")])
def test_alpacas_input_follows_its_instruction(load_one, given, text):
    task = load_one("custom", [{"input": given, "instruction": "Add.", "output": "4", "text": "Add. 4"}])
    assert (sent(task), task.test[0].columns) == (user(text), {"answer": "4"})


def test_an_input_without_its_instruction_is_no_prompt(load_one):
    with pytest.raises(UserError, match="line 1: the prompt is missing"):
        load_one("custom", [{"instruction": None, "input": "2 and 2", "output": "4"}])


@pytest.mark.parametrize(("others", "answer"), [({}, "4"), ({"answer": "5"}, "5")])
def test_sharegpts_last_reply_is_never_sent_and_is_the_answer_unless_a_column_is(load_one, others, answer):
    task = load_one("custom", [{"conversations": [*SHAREGPT, {"from": "gpt", "value": r"So \boxed{4}."}]} | others])
    assert (sent(task), task.test[0].columns) == ([RULES, *user("2+2?")], {"answer": answer})


def test_a_conversation_without_a_reply_needs_an_answer_or_a_reward(load_one):
    with pytest.raises(UserError, match="line 1: the answer is missing"):
        load_one("custom", [{"conversations": SHAREGPT}])
    assert sent(load_one("custom", [{"conversations": SHAREGPT}], own_reward=True)) == [RULES, *user("2+2?")]


@pytest.mark.parametrize("prompt", ["2+2?", user("2+2?"), [RULES, *user("2+2?")]])
def test_a_system_column_is_the_system_turn(load_one, prompt):
    assert sent(load_one("custom", [{"system": "Be brief.", "prompt": prompt, "answer": 4}])) == [RULES, *user("2+2?")]


def test_a_system_column_that_contradicts_the_prompt_is_refused_unless_it_is_left_out(load_one):
    rows = [{"system": "Linux", "prompt": [RULES, *user("2+2?")], "answer": 4}]
    with pytest.raises(UserError, match="line 1: the system column differs"):
        load_one("custom", rows)
    assert sent(load_one("custom", rows, columns={"system": ""})) == rows[0]["prompt"]


def test_with_an_own_reward_an_objects_prompt_column_is_the_whole_prompt_as_in_trl():
    rows = [{"prompt": "2+2?", "context": "For the reward.", "system": "Linux"}]
    task = read_task(make_config({"eval_data": rows, "reward": [len], "task": "custom"}), training=False)
    assert (sent(task), task.test[0].columns) == (user("2+2?"), {"context": "For the reward.", "system": "Linux"})


@pytest.mark.parametrize("text", ["OpenAI\to1", "#N/A", "2\ttimes", "    if x:\n        y()\n", "What is <think>"])
def test_a_prompt_is_sent_as_written(load_one, text):
    for prompt in (text, user(text)):
        assert sent(load_one("custom", [{"prompt": prompt, "answer": 4}])) == user(text)
    assert sent(load_one("custom", f'prompt,answer\n"{text}",4\n', "a.csv")) == user(text)


@pytest.mark.parametrize("text", ["2 \times 3", "\frac12", "Use \boxed{}."])
def test_latex_that_lost_its_backslash_is_not_trained_on(load_one, text):
    with pytest.raises(UserError, match=r"line 1: .*lost its backslash"):
        load_one("custom", [{"prompt": text, "answer": 4}])


def test_any_other_column_that_no_prompt_holds_is_named(load_one):
    row = {"Situation": "Ann has 3 cats.", "Question": "How many?", "Answer": 3}
    ((reason, count),) = load_one("custom", [row]).dropped.items()
    assert reason.endswith("which no prompt holds: 'Situation'") and count == 1
    assert not load_one("custom", [row], columns={"prompt": "Situation+Question"}).dropped


def test_options_in_columns_of_their_own_are_not_left_out(load_one):
    with pytest.raises(UserError, match=r"'B' .*--task choice"):
        load_one("custom", "question,A,B,answer\nWhich?,red,blue,A\n", "a.csv")


def test_a_tsv_of_one_column_keeps_a_quoted_line_break(load_one):
    assert sent(load_one("custom", 'prompt\n"One\ntwo"\n', "a.tsv", own_reward=True)) == user("One\ntwo")


def test_a_space_before_a_quoted_cell_is_refused(load_one):
    with pytest.raises(UserError, match="line 2: a space stands before the quotes"):
        load_one("custom", 'prompt,answer\nHalf of 1?, "1/2"\n', "a.csv")


def test_a_callers_message_may_say_anything():
    assert as_messages(user(R1_ZERO)) == user(R1_ZERO)


def test_reasoning_in_the_start_of_a_reply_is_refused_by_name(load_one):
    prompt = [*user("2+2?"), {"role": "assistant", "content": "It is", "reasoning_content": "Hm."}]
    with pytest.raises(UserError, match=r"line 1: .* no reasoning_content"):
        load_one("custom", [{"prompt": prompt, "answer": 4}])


@pytest.mark.parametrize("text", [R1_ZERO, "User: 2+2?\nAssistant: Let me see.\n<think>\n", "User: 2+2? Assistant: "])
def test_a_prompt_that_opens_its_reply_is_refused_unless_it_is_fed_raw(write, text):
    settings = {"task": "custom", "eval_data": write([{"prompt": text, "answer": 4}]), "adapter_scope": "all"}
    with pytest.raises(UserError, match=r"line 1: .*--raw-prompts"):
        read_task(make_config(settings), training=False)
    with pytest.raises(UserError, match="the task custom"):
        read_task(make_config(settings | {"task": "math", "raw_prompts": True}), training=False)
    (problem,) = read_task(make_config(settings | {"raw_prompts": True}), training=False).test
    assert (problem.prompt, problem.raw) == (text, True)

import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from binac_fast.errors import UserError
from binac_fast.problem import Problem
from binac_fast.rewards import WeightedRewards
from binac_fast.tasks import TaskOptions, load_task

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}]


@pytest.mark.parametrize("answer", ["007", "1/2", "1.10", "1e3", "1,000", "0", "no solution"])
def test_an_answer_stays_as_typed(load_one, answer):
    for content, name in (
        (f'question,answer\nq,"{answer}"', "a.csv"),
        ([{"problem": "q", "answer": answer}], "a.json"),
    ):
        (problem,) = load_one("custom", content, name).test
        assert (problem.prompt, problem.columns) == ("q", {"answer": answer})


@pytest.mark.parametrize("number", ["1.10", "0", "-0.50", "1e-05", "12345678901234567890123"])
def test_a_json_number_stays_as_typed_and_grades_right(load_one, number):
    task = load_one("custom", f'{{"question": "q", "answer": {number}}}')
    assert task.test[0].columns == {"answer": number}
    grades = WeightedRewards([task.reward])(task.test * 2, [rf"\boxed{{{number}}}", r"\boxed{3}"])
    assert [grade.reward for grade in grades] == [1, 0]


@pytest.mark.parametrize(
    ("solution", "answer"),
    [
        ("She makes 9 * 2 = <<9*2=18>>18 dollars a day.\n#### 1,800", "1,800"),
        (r"So it is $\boxed{\frac{1}{\sqrt{2}}}$.", r"\frac{1}{\sqrt{2}}"),
        (r"$\boxed{\left\{ 1 \right.}$", r"\left\{ 1 \right."),
        (r"It is $\boxed 2$, and again $\fbox{2}$.", "2"),
        ('="007"', "007"),
    ],
)
def test_the_answer_is_taken_from_a_worked_solution(load_one, solution, answer):
    assert load_one("custom", [{"problem": "q", "solution": solution}]).test[0].columns == {"answer": answer}


@pytest.mark.parametrize("solution", [r"\boxed{1} or \boxed{2}", r"\boxed{}", r"\boxed{1", "Adding them gives us 7."])
def test_a_solution_without_one_answer_is_counted_and_many_are_refused(load_one, solution):
    rows = [{"problem": f"q{i}", "solution": r"\boxed{1}"} for i in range(10)] + [
        {"problem": "x", "solution": solution}
    ]
    task = load_one("custom", rows)
    ((reason, count),) = task.dropped.items()
    assert (len(task.test), count) == (10, 1) and "data.jsonl, line 11" in reason
    with pytest.raises(UserError, match=r"line 3: .*1 of 3 rows are unusable"):
        load_one("custom", rows[-3:])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "q"}, "answer is missing"),
        ({"prompt": " ", "answer": 1}, "prompt is missing"),
        ({"prompt": "q", "answer": float("nan")}, "answer is missing"),
        ({"prompt": "q", "answer": float("inf")}, "not a finite number"),
        ({"prompt": "q", "answer": [1, 2]}, "text or a number"),
        ({"prompt": "q", "answer": "#DIV/0!"}, "spreadsheet error"),
        ({"prompt": "q", "answer": "2-Jan"}, "makes of a fraction"),
        ({"prompt": "q", "answer": "25\xa0000"}, "plain digits"),
        ({"prompt": "q", "answer": "1½"}, "plain digits"),
        ({"prompt": "q", "answer": "\frac{1}{2}"}, "lost its backslash"),
        ({"prompt": "q\ud83d", "answer": 1}, "not text"),
        ({"prompt": "q" * 1_000_001, "answer": 1}, "longer than 1,000,000"),
        ({"prompt": "Total", "answer": 26}, "row of totals"),
        ({"prompt": [*CHAT, {"role": "assistant", "content": "4"}], "answer": 4}, "gives the answer away"),
        ({"prompt": CHAT[:1], "answer": 4}, "end in a user or tool turn"),
        ({"prompt": "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", "answer": 4}, "through a chat template"),
        ({"prompt": "<bos><start_of_turn>user\nq<end_of_turn>\n", "answer": 4}, "through a chat template"),
        ({"prompt": "<｜begin▁of▁sentence｜><｜User｜>q<｜Assistant｜><think>", "answer": 4}, "chat template"),
        ({"prompt": "User: q\n\nAssistant:", "answer": 4}, "through a chat template"),
        ({"prompt": [{"role": "user", "content": "<s>[INST] q [/INST]"}], "answer": 4}, "through a chat template"),
        ({"prompt": "q", "answer": "\tan 1"}, "lost its backslash"),
        ({"prompt": "q", "answer": "2\tau"}, "lost its backslash"),
        ({"prompt": "q", "answer": "x \ne 3"}, "lost its backslash"),
        ({"prompt": "q", "answer": "h\nu"}, "lost its backslash"),
        ({"prompt": "q", "answer": ["\top"]}, "lost its backslash"),
        ({"prompt": [{"from": "narrator", "value": "q"}], "answer": 4}, "needs a role"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}], "answer": 4}, "text only"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(load_one, row, message):
    with pytest.raises(UserError, match=rf"data\.jsonl, line 2: .*{message}"):
        load_one("custom", [{"prompt": "fine", "answer": 1}, row])


def test_a_decimal_comma_is_not_taken_for_thousands(load_one):
    with pytest.raises(UserError, match=r"line 2: .*decimal comma"):
        load_one("custom", "question;answer\nq;1,250\n", "a.csv")


@pytest.mark.parametrize(
    "prompt",
    [CHAT, json.dumps(CHAT), repr(CHAT), [CHAT[0], {"role": "user", "content": [{"type": "text", "text": "2+2?"}]}]],
)
def test_messages_are_read_in_their_usual_spellings(load_one, prompt):
    assert load_one("custom", [{"prompt": prompt, "answer": 4}]).test[0].prompt == CHAT


def test_columns_are_found_refused_or_mapped(load_one):
    assert load_one("custom", "Final Answer,Question,solution\n4,q,long", "a.csv").test[0].columns == {"answer": "4"}
    row = {"prompt": "p", "question": "q", "reward_model": {"gold": "4"}}
    with pytest.raises(UserError, match="'prompt', 'question' could each be the prompt"):
        load_one("custom", [row])
    with pytest.raises(UserError, match=r"no answer column.*'reward_model'"):
        load_one("custom", [row], columns={"prompt": "question"})
    with pytest.raises(UserError, match="no such column"):
        load_one("custom", [row], columns={"prompt": "typo"})
    with pytest.raises(UserError, match="roles are prompt, answer"):
        load_one("custom", [row], columns={"gold": "question"})
    with pytest.raises(UserError, match="both the prompt and the answer"):
        load_one("custom", [row], columns={"prompt": "question", "answer": "question"})
    (problem,) = load_one("custom", [row], columns={"prompt": "x,question", "answer": "reward_model.gold"}).test
    assert (problem.prompt, problem.columns) == ("q", {"answer": "4"})


def test_an_own_reward_gets_every_other_column_untouched(write):
    data = write([{"prompt": "a", "answer": [1, 2], "n": 7}, {"prompt": "b", "answer": "x #### 1", "tag": "t"}])
    held = write([{"question": "c", "label": 1, "target": 2}], "eval.jsonl")
    task = load_task("custom", TaskOptions(data, held, reward=["judge"]))
    blank = dict.fromkeys(["answer", "n", "tag", "label", "target"])
    assert [problem.columns for problem in task.train + task.test] == [
        blank | {"answer": [1, 2], "n": 7},
        blank | {"answer": "x #### 1", "tag": "t"},
        blank | {"label": 1, "target": 2},
    ]


@pytest.mark.parametrize(
    "prompt", ["What does <|im_start|>assistant mean?", "<s> is a tag.", "def f():\n\tan = 1\n\to = 2"]
)
def test_a_prompt_may_quote_a_templates_marks_and_be_indented(load_one, prompt):
    assert load_one("custom", [{"prompt": prompt, "answer": 4}]).test[0].prompt == prompt


@pytest.mark.parametrize(("cell", "gold"), [(["5"], "5"), ([5], "5"), ("['5']", "5"), ("[5]", "[5]")])
def test_a_list_of_one_answer_is_that_answer(load_one, cell, gold):
    row = {"question": "q", "solution": ["Long."], "final_answer": cell}
    assert load_one("math", [row]).test[0].columns == {"answer": gold}


def test_verls_parquet_needs_no_column_flag(tmp_path):
    row = {"data_source": "gsm8k", "prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "4"}}
    pq.write_table(pa.Table.from_pylist([row | {"extra_info": {"index": 0}}]), tmp_path / "a.parquet")
    source = str(tmp_path / "a.parquet")
    assert load_task("custom", TaskOptions(eval_data=source), training=False).test == [Problem(CHAT, {"answer": "4"})]
    (problem,) = load_task("custom", TaskOptions(eval_data=source, reward=["judge"]), training=False).test
    assert problem.columns == {"data_source": "gsm8k", "reward_model": row["reward_model"], "extra_info": {"index": 0}}


def test_a_final_assistant_turn_starts_the_reply_unless_the_column_holds_whole_conversations(load_one):
    prompt = [*CHAT, {"role": "assistant", "content": "<think>\n"}]
    (problem,) = load_one("math", [{"prompt": prompt, "answer": 4}]).test
    assert problem.prompt == prompt and problem.messages == [CHAT[0], CHAT[1] | {"prefill": "<think>\n"}]
    assert load_one("custom", [{"messages": prompt}], own_reward=True).test == [Problem(CHAT, {"answer": "<think>\n"})]


def test_a_prefill_does_not_hide_that_a_problem_is_in_the_evaluation_set(write):
    rows = [{"prompt": [*CHAT, {"role": "assistant", "content": "Well,"}], "answer": 4}, {"prompt": "q", "answer": 1}]
    task = load_task("custom", TaskOptions(write(rows), write([{"prompt": CHAT, "answer": 4}], "eval.jsonl")))
    assert [problem.prompt for problem in task.train] == ["q"]


@pytest.mark.parametrize("own_reward", [False, True])
@pytest.mark.parametrize("form", ["json", "text", "parquet"])
def test_tools_and_tool_turns_are_kept(write, tmp_path, form, own_reward):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {key: {"type": "number"}}}} for key in "ab"]
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    turns = [*CHAT, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "4"}]
    row = {"prompt": json.loads(json.dumps(turns)), "tools": tools, "answer": "4"}
    if form == "text":
        row["tools"], row["prompt"][2]["content"] = json.dumps(tools), None
        row["prompt"][2]["tool_calls"][0]["function"]["arguments"] = '{"a": 2}'
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    source = str(tmp_path / "a.parquet") if form == "parquet" else write([row])
    (problem,) = load_task("custom", TaskOptions(eval_data=source, reward=["judge"] * own_reward), training=False).test
    assert problem.messages == [turns[0] | {"tools": tools}, *turns[1:]]


def test_a_tools_column_without_schemas_is_only_a_column(load_one):
    (problem,) = load_one("custom", [{"prompt": "q", "tools": ["saw"]}], own_reward=True).test
    assert (problem.tools, problem.columns) == ((), {"tools": ["saw"]})
    with pytest.raises(UserError, match="line 1: a tool must be an object with a name"):
        load_one("custom", [{"prompt": "q", "tools": [{"type": "function"}], "answer": 1}])


def test_problems_that_come_with_tests_are_code_problems(load_one):
    row = {"text": "Double it.", "solution": "def f(x): ...", "test_list": ["assert f(1) == 2", "assert f(2) == 4"]}
    assert load_one("custom", [row], unsafe_code=True).test == load_one("mbpp", [row], unsafe_code=True).test


def test_custom_needs_data():
    with pytest.raises(UserError, match="give --data"):
        load_task("custom", TaskOptions())


def test_loading_a_file_imports_no_large_library(write):
    data = write([{"prompt": f"q{i}", "answer": i} for i in range(3)])
    code = (
        f"import sys; from binac_fast.tasks import *; load_task('custom', TaskOptions({data!r}));"
        "assert not {'torch', 'datasets', 'pyarrow'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

"""The graders against published answers and labels. Run with -s for the figures in docs/rewards.md."""

import json
import os

import pytest

from binac_fast.rewards import code_reward, ifeval_reward, math_reward

STRIDE = 1 if os.environ.get("BINAC_TEST_FULL") else 10  # of MBPP, which starts three processes a problem
UNUSUAL = {126, 367, 596, 601, 927}  # their tests use a builtin's name, a module or the solution's classes


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def misses(name, keys, scores, labels=None):
    labels = [True] * len(keys) if labels is None else labels
    wrong = [key for key, score, label in zip(keys, scores, labels, strict=True) if score != label]
    print(f"\n{name}: {len(keys) - len(wrong)} of {len(keys)}; misses: {wrong}")
    return wrong


@pytest.mark.parametrize(
    "name, reply",
    [
        ("boxed", lambda row: rf"\boxed{{{row['answer']}}}"),
        ("marked", lambda row: f"The answer is ${row['answer']}$."),
        ("solution", lambda row: row["solution"]),
    ],
)
def test_math500_gold(public_data, name, reply):
    rows = read(public_data / "math/math500_test.jsonl")
    scores = math_reward([reply(row) for row in rows], [row["answer"] for row in rows])
    assert not misses(f"MATH-500 {name}", range(len(rows)), scores)


def test_math500_refuses_other_problems_answers(public_data):
    gold = [row["answer"] for row in read(public_data / "math/math500_test.jsonl")]
    others = gold[1:] + gold[:1]
    scores = math_reward([rf"\boxed{{{answer}}}" for answer in others], gold)
    same = [a == b.removeprefix("x=") for a, b in zip(gold, others, strict=True)]
    assert not misses("MATH-500 shifted", gold, scores, same)


@pytest.mark.parametrize("split", ["train", "test"])
def test_gsm8k_gold(public_data, split):
    solutions = [row["answer"] for row in read(public_data / f"gsm8k/{split}.jsonl")]
    scores = math_reward(solutions, [text.rpartition("####")[2] for text in solutions])
    assert not misses(f"GSM8K {split}", range(len(solutions)), scores)


def test_gsm8k_labels(public_data):
    rows = read(public_data / "gsm8k/graded_solutions.jsonl")
    cases = [(row["ground_truth"], v) for row in rows for v in row.values() if isinstance(v, dict)]
    scores = math_reward([v["solution"] for _, v in cases], [truth.rpartition("A:")[2] for truth, _ in cases])
    assert len(cases) == 1200
    assert not misses("GSM8K labels", range(len(cases)), scores, [v["is_correct"] for _, v in cases])


@pytest.mark.parametrize("file", ["mbpp.jsonl", "sanitized-mbpp.json"])
def test_mbpp_references(public_data, file):
    path = public_data / "mbpp" / file
    rows = read(path) if path.suffix == ".jsonl" else json.loads(path.read_text())
    rows = [row for i, row in enumerate(rows) if i % STRIDE == 0 or row["task_id"] in UNUSUAL]
    setups = [row.get("test_setup_code") or "\n".join(row.get("test_imports", [])) for row in rows]
    replies = [f"```python\n{row['code']}\n```" for row in rows]
    scores = code_reward(replies, [row["test_list"] for row in rows], setups)
    assert not misses(file, [row["task_id"] for row in rows], scores)


def test_ifeval_labels(public_data):
    pytest.importorskip("lm_eval")
    both = zip(
        *(read(public_data / f"ifeval/{name}.jsonl") for name in ("input_data", "graded_responses")), strict=True
    )
    rows = [graded | problem for problem, graded in both if problem["key"] != 2785]  # that prompt was reworded

    def column(name):
        return [row[name] for row in rows]

    scores = ifeval_reward(column("response"), column("instruction_id_list"), column("kwargs"), column("prompt"))
    assert not scores.errors
    assert misses("IFEval labels", column("key"), scores, column("follow_all_instructions")) == [1129]

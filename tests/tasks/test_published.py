"""The default sources, as small local copies of their layouts, and the publishers' own files."""

import json

import pytest

from binac_fast.errors import UserError
from binac_fast.rewards import WeightedRewards
from binac_fast.tasks import TaskOptions, load_task, pose
from tests.data.local_hub import LocalHub

OVERLAP = "also in the evaluation set"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return LocalHub(tmp_path, monkeypatch)


def sizes(task):
    return len(task.train), len(task.test), task.dropped.get(OVERLAP, 0)


def lines(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def test_math_defaults_drop_a_row_that_the_user_cannot_mend(hub):
    train = [{"problem": f"q{i}", "level": "Level 1", "solution": rf"$\boxed{{{i}}}$"} for i in range(20)]
    train[5]["problem"] = ""
    test = [{"problem": "q0", "solution": r"$\boxed{0}$", "answer": "0"}]
    hub.publish("DigitalLearningGmbH/MATH-lighteval", {"default": {"train": train, "test": train[:3]}})
    hub.publish("HuggingFaceH4/MATH-500", {"default": {"test": test}})
    task = load_task("math", TaskOptions())
    assert sizes(task) == (18, 1, 1) and sum(task.dropped.values()) == 2
    assert task.test[0].prompt == pose("math", "q0").prompt


def test_gsm8k_defaults_and_a_mapping_that_is_only_for_the_users_file(hub, write):
    splits = {split: [{"question": split, "answer": "So.\n#### 18"}] for split in ("train", "test")}
    hub.publish("openai/gsm8k", {"main": splits, "socratic": splits})
    assert load_task("gsm8k", TaskOptions()).test[0].columns == {"answer": "18"}
    options = TaskOptions(eval_data=write([{"q": "mine", "answer": 1}]), column=["prompt=q"])
    assert sizes(load_task("gsm8k", options)) == (1, 1, 0)


def test_gpqa_defaults_train_on_what_diamond_leaves(hub):
    header = "Pre-Revision Question,Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3\n"
    rows = [f"old,q{i},None,b,c,d\n" for i in range(5)]
    configs = {"gpqa_extended": {"train": header + "".join(rows)}, "gpqa_diamond": {"train": header + rows[0]}}
    hub.publish("Idavidrein/gpqa", configs)
    assert sizes(load_task("gpqa", TaskOptions())) == (4, 1, 1)


def test_choice_defaults_keep_one_question_with_other_choices(hub):
    def row(texts, labels):
        return {
            "id": "x",
            "question": "Which?",
            "choices": {"text": [*texts], "label": [*labels]},
            "answerKey": labels[1],
        }

    splits = {"train": [row("xy", "AB"), row("uv", "12")], "test": [row("yx", "AB")]}
    hub.publish("allenai/ai2_arc", {"ARC-Challenge": splits, "ARC-Easy": splits})
    task = load_task("choice", TaskOptions())
    assert sizes(task) == (1, 1, 1) and task.train[0].columns == {"answer": "B"}


def test_mbpp_defaults(hub):
    ids = {"prompt": 1, "test": 11, "validation": 511, "train": 601}
    tests = ["assert remove_Occ(1)", "assert remove_Occ(2)"]
    splits = {s: [{"task_id": i, "text": s, "test_list": tests, "test_setup_code": ""}] for s, i in ids.items()}
    splits = {
        s: rows if s == "test" else [rows[0] | {"test_list": ["assert 1", "assert 2"]}] for s, rows in splits.items()
    }
    hub.publish("google-research-datasets/mbpp", {"full": splits, "sanitized": splits})
    assert sizes(load_task("mbpp", TaskOptions(unsafe_code=True))) == (3, 1, 0)


def test_own_code_problems_are_not_split_by_mbpps_ids(write):
    rows = [{"task_id": i, "text": f"q{i}", "test_list": ["assert 1", "assert 2"]} for i in range(100)]
    assert sizes(load_task("mbpp", TaskOptions(write(rows), unsafe_code=True))) == (90, 10, 0)


def test_ifeval_defaults_grade_despite_arrows_padding(hub):
    kwargs = [{}, {"num_highlights": 3.0}]
    names = ["punctuation:no_comma", "detectable_format:number_highlighted_sections"]
    rows = [{"key": i, "prompt": f"q{i}", "instruction_id_list": names, "kwargs": kwargs} for i in range(10)]
    hub.publish("google/IFEval", {"default": {"train": rows}})
    task = load_task("ifeval", TaskOptions())
    assert sizes(task) == (9, 1, 0)
    grades = WeightedRewards([task.reward])(task.test * 2, ["*a* *b* *c*", "*a* *b*"])
    assert [grade.reward for grade in grades] == [1, 0]


def test_an_ifeval_count_is_checked_at_load(load_one):
    row = {"prompt": "q", "instruction_id_list": ["detectable_format:number_highlighted_sections"]}
    task = load_one("ifeval", [row | {"kwargs": [{"num_highlights": "3"}]}])
    assert task.test[0].columns["kwargs"] == [{"num_highlights": 3}]
    with pytest.raises(UserError, match="line 1: num_highlights must be a whole number"):
        load_one("ifeval", [row | {"kwargs": [{"num_highlights": "n/a"}]}])


@pytest.mark.parametrize(
    ("name", "data", "eval_data", "expected"),
    [
        ("custom", "math/math_train_3000.jsonl", None, (2700, 300, 0)),
        ("math", "math/math_train_3000.jsonl", "math/math500_test.jsonl", (3000, 500, 0)),
        ("gsm8k", "gsm8k/train.jsonl", "gsm8k/test.jsonl", (7473, 1319, 0)),
        ("mbpp", "mbpp/mbpp.jsonl", None, (471, 500, 3)),
        ("mbpp", "mbpp/mbpp.jsonl", "mbpp/mbpp.jsonl", (471, 500, 3)),
        ("mbpp", "mbpp/sanitized-mbpp.json", None, (169, 257, 1)),
        ("ifeval", "ifeval/input_data.jsonl", None, (487, 54, 0)),
    ],
)
def test_the_publishers_files(public_data, name, data, eval_data, expected):
    options = TaskOptions(str(public_data / data), eval_data and str(public_data / eval_data), unsafe_code=True)
    assert sizes(load_task(name, options)) == expected


def test_boxed_answers_equal_math500s_own(public_data, load_one):
    rows = lines(public_data / "math/math500_test.jsonl")
    task = load_one("custom", [{"problem": row["problem"], "solution": row["solution"]} for row in rows])
    published = {row["problem"].strip(): row["answer"].strip() for row in rows}
    assert len(task.test) >= 490
    assert all(problem.columns["answer"] == published[problem.prompt] for problem in task.test)


def test_mmlus_indices_become_letters_that_grade(public_data):
    path = public_data / "science_mc/mmlu_science_test.jsonl"
    task = load_task("choice", TaskOptions(eval_data=str(path)), training=False)
    published = [(row["question"].strip(), "ABCD"[row["answer"]]) for row in lines(path)]
    assert sorted((p.prompt.rpartition("\n\nA. ")[0], p.columns["answer"]) for p in task.test) == sorted(published)
    replies = [f"Answer: {problem.columns['answer']}" for problem in task.test]
    assert all(grade.correct for grade in WeightedRewards([task.reward])(task.test, replies))


def test_no_hidden_mbpp_test_is_in_a_prompt(public_data):
    task = load_task("mbpp", TaskOptions(str(public_data / "mbpp/mbpp.jsonl"), unsafe_code=True))
    for problem in task.train + task.test:
        visible, *hidden = problem.columns["test_list"]
        assert visible in problem.prompt and problem.prompt.count("assert ") == 1
        assert all(test == visible or test not in problem.prompt for test in hidden)

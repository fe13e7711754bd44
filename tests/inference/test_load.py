import json

import pytest

import binac_fast
from binac_fast import UserError
from binac_fast.runs.folder import read_log
from binac_fast.tasks.toy.numbers import EXAMPLES
from tests.inference.oracle import ENVIRONMENT, SYSTEM, greedy, peft_model
from tests.tiny import user


def assistant(text):
    return {"role": "assistant", "content": text}


def sent(solver, prompt):
    return solver.solve([prompt])[0][0]["messages"]


@pytest.fixture(scope="module")
def solver(trained):
    return binac_fast.load(trained())


@pytest.mark.parametrize("scope", ["reply", "all"])
def test_a_batch_gives_what_peft_does_for_each_prompt_in_order(trained, scope):
    run, questions = trained(scope=scope, dtype="float32"), [f"What is {n}{'!' * (n % 4)}?" for n in range(7)]
    prompts = [user(question) if n % 2 else question for n, question in enumerate(questions)]
    solved = binac_fast.load(run, decode_rows=2).solve(prompts)  # more prompts than are in flight
    assert [turns[0]["messages"] for turns in solved] == [[SYSTEM, *user(question)] for question in questions]
    assert len({turns[0]["reply"] for turns in solved}) > 1
    twins = {name: peft_model(run, name) for name in ("actor", "critic")}
    for turns in solved[::2]:
        assert [turn["role"] for turn in turns] == ["attempt", "feedback", "revision"]
        for turn, name, limit in zip(turns, ["actor", "critic", "actor"], [5, 3, 5], strict=True):
            assert turn["reply"] == greedy(*twins[name], turn["messages"], limit)
    assert binac_fast.solve(questions[3], run, quiet=True) == solved[3]


@pytest.mark.parametrize(
    ("method", "scope"), [("grpo", "reply"), ("sdpo", "all"), ("golf", "all"), ("fcp", "reply"), ("nlac", "all")]
)
def test_every_other_method_answers_with_its_actor(trained, method, scope):
    run = trained(method, scope, dtype="float32")
    for (turn,) in binac_fast.load(run).solve(["Why?", user("How?")]):
        assert turn["messages"][0] == SYSTEM and ("<EF>" in turn["messages"][1]["content"]) == (method == "fcp")
        assert turn["reply"] == greedy(*peft_model(run), turn["messages"], 5)


def test_messages_keep_their_own_parts_and_get_the_trained_ones_that_they_lack(solver, tiny_model):
    own, history = {"role": "system", "content": "Mine."}, [*user("A?"), assistant("B")]
    assert sent(solver, [own, *user("Why?")]) == [own, *user("Why?")]
    assert sent(solver, [*history, *user("Why?")]) == [SYSTEM, *history, *user("Why?")]
    assert sent(solver, [*user("Why?"), assistant("As")]) == [SYSTEM, user("Why?")[0] | {"prefill": "As"}]
    numbers = binac_fast.load(model=tiny_model(), task="numbers", max_new_tokens=2)
    assert sent(numbers, [own, *user("Why?")]) == [own, *EXAMPLES, *user("Why?")]
    assert sent(numbers, [*EXAMPLES, *user("Why?")]) == sent(numbers, "Why?") == [*EXAMPLES, *user("Why?")]


def test_a_tasks_wording_is_added_once(tiny_model):
    solver = binac_fast.load(model=tiny_model(), task="math", method="grpo", max_new_tokens=2)
    worded = sent(solver, "Why?")
    assert "\\boxed" in worded[0]["content"] and sent(solver, user("Why?")) == sent(solver, worded) == worded
    assert sent(solver, [SYSTEM, *user("Why?")]) == [SYSTEM, *worded]


def test_a_custom_run_with_tests_is_posed_as_the_code_task(trained, tmp_path):
    rows = [{"prompt": f"Add {n}.", "test_list": [f"assert f(0) == {n}", f"assert f(1) == {n + 1}"]} for n in range(9)]
    (tmp_path / "code.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = trained(data=tmp_path / "code.jsonl", reward=())
    wording = read_log(run, "samples")[0]["messages"][-1]["content"].rpartition("\n\n")[2]
    for _ in range(2):
        ((attempt, feedback, _),) = binac_fast.load(run, trust_run=True).solve(["Pass `assert f(7) == 8`."])
        assert attempt["messages"] == user(f"Pass `assert f(7) == 8`.\n\n{wording}") and "```python" in wording
        assert not feedback["messages"][-1]["content"].startswith("Review")  # the diagnostics come first
        (run / "origin.json").unlink(missing_ok=True)  # as the first version left a run


def test_an_environment_gets_its_instructions_once_and_its_error_names_the_prompt(tiny_model, tmp_path):
    (tmp_path / "echo.py").write_text(ENVIRONMENT)
    solver = binac_fast.load(model=tiny_model(), method="grpo", env=f"{tmp_path}/echo.py:Echo", max_new_tokens=2)
    assert sent(solver, "Go.")[0]["content"] == "Play."
    assert sent(solver, [SYSTEM, *user("Go.")])[0]["content"] == "Play.\n\nBe terse."
    with pytest.raises(UserError, match=r"prompts\[1\]: environment Echo raised .*a bad game"):
        solver.solve(["Go.", "bad", "Go."])
    assert len(solver.solve(["Go."] * 3)) == 3


@pytest.mark.parametrize(
    ("prompts", "error"),
    [
        ("Why?", "takes a list of prompts"),
        ([SYSTEM, *user("Why?")], r"prompts\[0\]: a prompt is a string or a list of messages"),
        (["Why?", " "], r"prompts\[1\]: the question is empty"),
        (["Why?", [SYSTEM]], r"prompts\[1\]: .*must end in a user"),
        (["Why?", "Why?", "7" * 600], r"prompts\[2\]: .*over 512 tokens.*--max-prompt-tokens"),
    ],
)
def test_a_bad_prompt_is_named(solver, prompts, error):
    with pytest.raises(UserError, match=error):
        solver.solve(prompts)


def test_sampling_differs_between_prompts_and_calls_and_repeats_with_the_seed(trained):
    def replies(**temperature):
        with binac_fast.load(trained(), **temperature) as solver:
            assert solver.solve([]) == []
            found = [turns[0]["reply"] for _ in range(2) for turns in solver.solve(["Why?"] * 2)]
        with pytest.raises(UserError, match="closed"):
            solver.solve(["Why?"])
        return found

    assert len(set(first := replies(eval_temperature=1.0))) == 4 and replies(temperature=1.0) == first


@pytest.mark.parametrize("text", ["OpenAI\to1", "#N/A"])
def test_a_message_is_text(solver, text):
    assert sent(solver, user(text)) == sent(solver, text) == [SYSTEM, *user(text)]

"""What reaches the model in real runs, and what is logged of its replies. Only the replies' texts are scripted."""

import re
from dataclasses import replace

import pytest

import binac_fast
from binac_fast import api
from binac_fast.errors import UserError
from binac_fast.model.chat import ChatFormat
from binac_fast.rollout import RolloutContext
from binac_fast.runs.folder import read_log
from binac_fast.tasks import TASKS, is_multi_turn
from tests.commands import small

MARK = "Notes follow:"
VISIBLE = "assert double(1) == 2"
CODE = "```python\ndef double(x): return 2\n```"
GPQA = {"Question": "q", "Incorrect Answer 2": "y", "Incorrect Answer 3": "z"}
NO_COMMA = {"prompt": "Greet me.", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}


def mbpp(hidden, visible=VISIBLE):
    return {"text": "Double it.", "test_list": [visible, f"assert double(5) == {hidden}"]}


# A task's reply, a row on which that is right, the same row with another secret, and all that the critic may be told.
CASES = {
    "custom": ("7", {"prompt": "q", "answer": "7"}, {"prompt": "q", "answer": "8"}, ""),
    "math": ("7", {"problem": "q", "answer": "7"}, {"problem": "q", "answer": "8"}, ""),
    "gsm8k": ("7", {"question": "q", "answer": "#### 7"}, {"question": "q", "answer": "#### 8"}, ""),
    "choice": ("Answer: A", *({"question": "q", "choices": ["x", "y"], "answer": c} for c in "AB"), ""),
    "gpqa": ("Answer: A", *(GPQA | {"Correct Answer": a, "Incorrect Answer 1": b} for a, b in ("wx", "xw")), ""),
    "mbpp": (CODE, mbpp(2), mbpp(10), f"passed\n  {VISIBLE}"),
    "ifeval": (
        "Hi, you",
        NO_COMMA,
        NO_COMMA,
        "Broken constraints:\n- In your entire response, refrain from the use of any commas.",
    ),
}
CHECKED = {*CASES, "secret", "commands", "files", "sql", "options"}
GENERATED = [name for name in TASKS if name not in CHECKED and not is_multi_turn(name)]


@pytest.fixture
def play(tiny_model, tmp_path, write, monkeypatch):
    """Trains for a step, with evaluations. `play.sent` holds each conversation that the model was given."""
    generate = RolloutContext.generate

    async def scripted(self, messages, adapter, params, n=1, **options):
        text = run.reply if adapter == "actor" else "Hm." if adapter else "THE JUDGE SAYS"
        run.sent += [(adapter, messages)] * n
        replies = await generate(self, messages, adapter, replace(params, max_tokens=1), n, **options)
        return [replace(r, text=text, context=replace(r.context, opening=run.opening)) for r in replies]

    def run(task, reply, row=None, opening="", **settings):
        run.sent, run.reply, run.opening, run.count = [], reply, opening, run.count + 1
        if row:
            wording = next(name for name in ("prompt", "problem", "question", "Question", "text") if name in row)
            settings |= {"data": write([row]), "eval_data": write([row | {wording: "Another."}], "test.jsonl")}
        if settings.setdefault("method", "binac") == "binac":
            settings = {"critique_template": f"{MARK}{{diagnostics}}", "revisions": 1} | settings
        sizes = {"steps": 1, "problems": 1, "group_size": 2, "eval_size": 1, "max_new_tokens": 48, "lora_rank": 2}
        out = tmp_path / f"run{run.count}"
        return binac_fast.train(
            quiet=True, model=str(tiny_model()), task=task, out=out, device="cpu", **sizes | settings
        )

    run.count = 0
    run.notes = lambda: {messages[-1]["content"].removeprefix(MARK) for who, messages in run.sent if who == "critic"}
    monkeypatch.setattr(RolloutContext, "generate", scripted)
    return run


@pytest.mark.parametrize("task", CASES)
def test_no_prompt_depends_on_the_secret_and_the_critic_reads_the_same_in_training_and_evaluation(play, task):
    reply, row, other, notes = CASES[task]
    if task == "ifeval":
        pytest.importorskip("lm_eval")
    play(task, reply, other)
    before = play.sent
    play(task, reply, row, reward_feedback="always")
    assert play.sent == before and play.notes() == {notes}


@pytest.mark.parametrize("task", GENERATED)
def test_a_generated_task_tells_the_critic_nothing(play, task):
    run = play(task, "7")
    api.solve("What is 3 + 4?", run.path, quiet=True)
    assert play.notes() == {""}


def test_the_commands_checker_speaks_in_training_evaluation_and_solve_and_only_to_the_critic(play):
    run = play("commands", "jump 7", revision_template="{feedback}")
    assert play.notes() and all(re.fullmatch(r"Error: use \w+, \w+, \w+ or \w+\.", note) for note in play.notes())
    assert not any("Error" in messages[-1]["content"] for who, messages in play.sent if who == "actor")
    worked = play.sent[0][1][:-1]
    play.sent = []
    api.solve("Switch off lamp 7.", run.path, quiet=True)
    assert play.sent[0][1] == [*worked, {"role": "user", "content": "Switch off lamp 7."}]
    assert play.notes() == {"Error: use blink, brighten, dim or stop."}


def test_the_folders_listing_reaches_the_critic_alone_also_in_solve(play):
    run = play("files", "nothing.txt")
    api.solve("Open my report.", run.path, quiet=True)
    assert all(re.fullmatch(r"No such file\. The folder has \S+, \S+ and \S+\.", note) for note in play.notes())
    assert len(play.notes()) == 3 and any(" report." in note for note in play.notes())
    worked = len(play.sent[0][1]) - 1
    assert not any("folder" in str(messages[worked:]) for who, messages in play.sent if who == "actor")


def test_the_columns_reach_the_critic_and_outside_training_never_the_actor(play):
    run = play("sql", "SELECT wage FROM staff", group_size=1)
    play.sent = []
    api.evaluate(run.path, quiet=True)
    api.solve("Get the age of row 3 in staff.", run.path, quiet=True)
    assert all(re.fullmatch(r"no such column: wage\. Columns: (\w+_\w+[,.] ?){4}", note) for note in play.notes())
    worked = len(play.sent[0][1]) - 1
    assert {who for who, messages in play.sent if "Columns" in str(messages[worked:])} == {"critic"}
    assert all(messages[:worked] == play.sent[0][1][:worked] for _, messages in play.sent)


def test_solve_gives_the_critic_what_training_did(play):
    run = play("mbpp", CODE, mbpp(10), judge_critiques=True, judge_max_tokens=4)
    trained = play.notes()
    play.sent = []
    api.solve(f"Double it. It must pass `{VISIBLE}`.", run.path, quiet=True)
    assert play.notes() == trained == {f"passed\n  {VISIBLE}\nTHE JUDGE SAYS"}


def test_a_wrapper_passes_on_no_verdict_and_golf_may_read_one(play, write):
    wrapper = (
        "from binac_fast.rewards import code_reward\ndef f(**k): return [(s, s.feedback) for s in code_reward(**k)]"
    )
    play("mbpp", CODE, mbpp(10), reward=[write(wrapper, "wrapper.py") + ":f"])
    assert "tests passed" not in str(play.sent)
    play("mbpp", CODE, mbpp(10), method="golf")
    assert "1 of 2 tests passed." in str(play.sent)


def test_a_long_assert_crowds_out_neither_its_outcome_nor_the_judge(play):
    row = mbpp(10, f"assert double(len({list(range(40))})) == 80")
    play("mbpp", CODE, row, max_diagnostic_tokens=48, judge_critiques=True, judge_max_tokens=4)
    (notes,) = play.notes()
    assert notes.startswith("failed: the code returned 2") and notes.endswith("\nTHE JUDGE SAYS") and "80" not in notes


@pytest.mark.parametrize("task", ["math", "choice", "mbpp"])
def test_a_reply_cut_off_inside_the_thought_that_the_header_opened_scores_zero(play, task):
    reply, row, *_ = CASES[task]
    texts = (reply, f"</think>\n{reply}", f"</think>\n{reply}\n<think>But")
    runs = [play(task, text, row, "<think>\n", method="grpo", steps=0) for text in texts]
    assert [run.evaluations[0]["accuracy"] for run in runs] == [0, 1, 0]


def test_a_full_stop_passes_ifeval_as_published_and_teaches_nothing(play):
    pytest.importorskip("lm_eval")
    run = play("ifeval", ".", NO_COMMA, method="fcp", offline_steps=0)
    assert (run.evaluations[0]["accuracy"], run.metrics[0]["reward"]) == (1, 0)
    (feedback,) = {line["reply"] for line in read_log(run.path, "samples") if line["role"] == "feedback"}
    assert "must have words" in feedback and "Correct" not in feedback


def test_accuracy_with_several_functions(play, write):
    file = write(
        "def format(completions): return [1] * len(completions)\ndef correct(prompts): return [0] * len(prompts)",
        "rw.py",
    )
    row, settings = CASES["custom"][1], {"reward": [f"{file}:format", f"{file}:correct"], "reward_weights": [0.25, 1]}
    run = play("custom", "8", row, **settings)
    for line in (run.metrics[0], run.evaluations[0]):
        assert (line["reward"], line["rewards/format/mean"], line["rewards/correct/mean"]) == (0.25, 1, 0)
        assert not any("accuracy" in name for name in line)
    for name in ("correct", "rw.py:correct"):
        assert api.evaluate(run.path, accuracy_reward=name, quiet=True).metrics["accuracy"] == 0
    assert play("custom", "8", row, reward=[f"{file}:format", "math_reward"]).evaluations[0]["accuracy"] == 0
    with pytest.raises(UserError, match="none of the reward functions: format, correct"):
        play("custom", "8", row, accuracy_reward="right", **settings)
    with pytest.raises(UserError, match="golf must know which replies are right; give --accuracy-reward"):
        play("custom", "8", row, method="golf", **settings)


def test_raw_prompts_reach_the_model_as_they_are_in_training_evaluation_and_solve(
    tiny_model, tmp_path, write, monkeypatch
):
    contexts, encode = [], ChatFormat.encode

    def recorded(self, messages):
        contexts.append(self.tokenizer.decode((context := encode(self, messages)).ids))
        return context

    monkeypatch.setattr(ChatFormat, "encode", recorded)
    prompts = [f"User: {n}+1? Assistant: <think>" for n in range(3)]
    data = write([{"prompt": prompt, "answer": 1} for prompt in prompts[:2]])
    run = binac_fast.train(**small(tiny_model(), tmp_path / "run", steps=1, data=data, raw_prompts=True))
    api.solve(prompts[2], run.path, quiet=True)
    asked = [context for context in contexts if "+1?" in context]
    assert set(prompts) < set(asked) and all(context.startswith(tuple(prompts)) for context in asked)

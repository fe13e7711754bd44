"""FCP's two stages, its feedback and conditions, and its loss against the likelihood on transformers + PEFT."""

import json
from dataclasses import replace

import pytest

import binac_fast
from binac_fast import UserError
from binac_fast.methods.fcp.config import ABOUT_LENGTH, STYLES
from binac_fast.methods.fcp.method import Fcp
from binac_fast.problem import Problem
from binac_fast.rewards import Score
from binac_fast.rewards.score import Failure, Results
from binac_fast.runs.folder import read_log
from binac_fast.runs.settings import make_config
from tests.commands import small
from tests.methods.staging import Staged, assert_resumes_exactly, assert_same_update, of_role, scripted, stage
from tests.tiny import make_engine, peft_twin, twin_logp, user

PROBLEM = Problem("What is the answer?", {"answer": "GOLD"})
SIZES = {"max_new_tokens": 6, "minibatches": 1}
ROWS = [
    {"prompt": "One?", "response": "ab", "feedback": "Lovely.", "positive": True},
    {"prompt": user("Two?"), "response": "7", "feedback": "Right and concise.", "positive": True},
    {"prompt": "Three?", "response": "no", "feedback": "Bad {question}.", "positive": False},
    {"prompt": "Four?", "response": "4", "feedback": "Hm."},
]


@pytest.fixture
def engine(tiny_model):
    return make_engine(tiny_model(), "all")


def triples_file(folder, rows=ROWS):
    path = folder / "triples.jsonl"
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


def saying(*texts):
    return lambda conversations: list(texts[: len(conversations)])


def trained_turns(rollout):
    return [example.completion.messages[-1]["content"] for update in rollout.updates for example in update.examples]


def sampled_turns(rollout):
    return {sample.messages[-1]["content"] for sample in of_role(rollout, "attempt")}


@pytest.mark.parametrize(
    ("scope", "average", "offline"), [("all", "sequence", 0), ("reply", "token", 0), ("all", "token", 1)]
)
def test_the_loss_is_every_responses_likelihood_under_its_own_feedback(tiny_model, scope, average, offline):
    engine = make_engine(tiny_model(), scope, dtype="float32")
    feedback, lengths = ["Good.", "Bad.", "Bad.", "So <|im_end|> so."], [1, 6, 3, 4]
    settings = {"offline_steps": offline, "loss_average": average, "temperature": 0.7, "feedback_source": "judge"}
    policy, reward = Staged(engine, lengths), scripted([1, -5, 0, None])
    fcp = stage(Fcp, policy, reward, judge=saying(*feedback), max_new_tokens=6, minibatches=2, **settings)
    rollout = fcp.collect([PROBLEM], 1)
    responses = of_role(rollout, "attempt")
    assert {reply.adapter for reply in responses} == {None if offline else "actor"}

    twin = peft_twin(tiny_model(), engine)
    for update, part in zip(rollout.updates, [(0, 1), (2, 3)], strict=True):
        contexts = {n: engine.chat.encode(user(f"<EF>{feedback[n]}</EF>What is the answer?")) for n in part}
        likelihood = sum(twin_logp(twin, replace(responses[n], context=contexts[n])).sum() for n in part)
        count = 2 if average == "sequence" else sum(lengths[n] for n in part)
        assert_same_update(engine, update, twin, -likelihood / count)


def test_the_offline_loss_on_a_file_is_its_likelihood(tiny_model, tmp_path):
    engine = make_engine(tiny_model(), "all", dtype="float32")
    settings = {"triples_file": triples_file(tmp_path), "problems": 1, **SIZES}
    fcp = stage(Fcp, engine, scripted([]), train=[PROBLEM], **settings)
    (update,) = fcp.collect([PROBLEM], 1).updates
    twin, tokenizer, likelihood = peft_twin(tiny_model(), engine), engine.chat.tokenizer, 0
    for row, question in zip(ROWS, ["One?", "Two?", "Three?", "Four?"], strict=True):
        context = engine.chat.encode(user(f"<EF>{row['feedback']}</EF>{question}"))
        ids = tokenizer.encode(row["response"] + "<|im_end|>", add_special_tokens=False)
        likelihood += twin_logp(
            twin, replace(update.examples[0].completion, context=context, ids=ids, temperature=1)
        ).sum()
    assert_same_update(engine, update, twin, -likelihood / 4)
    assert fcp.method.pool == ["Lovely."]


@pytest.mark.parametrize(("length_filter", "pool"), [(True, ["Sound."]), (False, ["Sound.", "Nice and brief."])])
def test_the_online_stage_samples_under_the_offline_stages_praise(engine, length_filter, pool):
    judge = saying(*["Sound.", "Nice and brief.", "Wrong.", "Sound."] * 12)
    settings = {"offline_steps": 1, "feedback_source": "judge", "length_filter": length_filter, **SIZES}
    fcp = stage(Fcp, engine, scripted([1, 1, 0, 1] + [1] * 48), judge=judge, **settings)
    assert sampled_turns(fcp.collect([PROBLEM], 1)) == {PROBLEM.prompt}
    assert sampled_turns(fcp.collect([PROBLEM] * 12, 2)) == {f"<EF>{text}</EF>{PROBLEM.prompt}" for text in pool}
    assert fcp.method.pool == pool


def test_offline_pairs_keep_a_right_and_a_wrong_response_of_each_mixed_group_and_only_offline(engine):
    problems = [Problem(text) for text in ("Mixed?", "Right?", "Wrong?")]
    reward = scripted([0, 1, 0, 1, 1, 1, None, 1, 0, 0, 0, 0] * 2 + [0] * 4)
    fcp = stage(Fcp, engine, reward, offline_steps=2, offline_pairs=True, **SIZES)
    wrong, right = trained_turns(fcp.collect(problems, 1))
    assert wrong in [f"<EF>{text}</EF>Mixed?" for text in STYLES["reviewer"].wrong]
    assert right in [f"<EF>{text}</EF>Mixed?" for text in STYLES["reviewer"].right]
    assert len(trained_turns(fcp.collect(problems, 3))) == 11
    assert trained_turns(fcp.collect(problems[:1], 2)) == []


def test_a_given_pool_is_used_and_is_filtered_too(engine):
    fcp = stage(Fcp, engine, scripted([0] * 4), offline_steps=0, condition_pool=["Superb."], **SIZES)
    assert sampled_turns(fcp.collect([PROBLEM], 1)) == {f"<EF>Superb.</EF>{PROBLEM.prompt}"}
    with pytest.raises(UserError, match="speaks of length"):
        make_config({"method": "fcp", "condition_pool": ["Right, and to the point."]})


def test_the_length_filter():
    refused = ["Concise!", "succinctly put", "Short and sweet", "not too long", "no verbosity", "I like its brevity"]
    assert all(map(ABOUT_LENGTH.search, refused))
    kept = ["It belongs here", "a neat shortcut", "no shortcomings", *STYLES["user"].right, *STYLES["reviewer"].right]
    assert not any(map(ABOUT_LENGTH.search, kept))


@pytest.mark.parametrize("name", STYLES)
def test_a_tasks_feedback_words_the_verdict_and_the_diagnostics(engine, name):
    reward = scripted([(1, "Kept out."), (0, "Off by one."), Score(0, parsed=False), None])
    rollout = stage(Fcp, engine, reward, feedback_style=name, **SIZES).collect([PROBLEM], 1)
    right, wrong, unclear = (turn[4:].partition("</EF>")[0] for turn in trained_turns(rollout))
    assert right in STYLES[name].right
    assert wrong in [f"{phrase} Off by one." for phrase in STYLES[name].wrong]
    assert unclear in STYLES[name].unclear


@pytest.mark.parametrize("name", STYLES)
def test_the_judge_reads_the_gold_answer_and_its_failures_are_counted_not_trained_on(engine, name):
    def judge(conversations):
        assert all("GOLD" in turn["content"] and STYLES[name].voice in turn["content"] for (turn,) in conversations)
        return Results(["x" * 500, Failure("down"), " ", "Fine."])

    settings = {"feedback_source": "judge", "feedback_style": name, "max_diagnostic_tokens": 8, **SIZES}
    fcp = stage(Fcp, engine, scripted([0] * 4), judge=judge, **settings)
    rollout = fcp.collect([PROBLEM], 1)
    assert trained_turns(rollout) == [f"<EF>{t}</EF>{PROBLEM.prompt}" for t in ("x" * 8, "Fine.")]
    assert (rollout.errors.total(), rollout.counts.shortened) == (2, 1)


def test_a_triple_is_skipped_if_its_bare_question_is_anywhere_in_the_evaluation_set(tiny_model, tmp_path):
    for name, questions in {"train": ["Five?"], "test": ["one ?", "Three?"]}.items():
        lines = [json.dumps({"question": question, "answer": "#### 1"}) + "\n" for question in questions]
        (tmp_path / f"{name}.jsonl").write_text("".join(lines))
    data = {"task": "gsm8k", "data": tmp_path / "train.jsonl", "eval_data": tmp_path / "test.jsonl", "eval_size": 0}
    settings = small(tiny_model(), tmp_path / "run", method="fcp", steps=1, max_new_tokens=6, **data)
    assert binac_fast.train(**settings, triples_file=triples_file(tmp_path, ROWS)).metrics[0]["skipped_triples"] == 2


def test_rows_that_are_too_long_or_held_out_are_skipped_and_counted(engine, tmp_path):
    rows = [*ROWS, ROWS[0] | {"response": "x" * 6}, ROWS[0] | {"prompt": "x" * 600}]
    settings = {"triples_file": triples_file(tmp_path, rows), "problems": 3, **SIZES}
    rollout = stage(Fcp, engine, scripted([]), train=[PROBLEM], test=[Problem("Two?")], **settings).collect([], 1)
    assert rollout.metrics["skipped_triples"] == [3]
    assert {turn.partition("</EF>")[2] for turn in trained_turns(rollout)} == {"One?", "Three?", "Four?"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "a", "response": "b"}], "needs one feedback column"),
        ([ROWS[0], ROWS[0] | {"feedback": " "}], "line 2: the feedback is missing"),
        ([ROWS[0] | {"positive": "perhaps"}], "true or false"),
        ([ROWS[0] | {"response": "x" * 99}], "1 of 1 rows are over"),
    ],
)
def test_a_bad_file_is_refused_before_the_first_step(engine, tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        stage(Fcp, engine, scripted([]), train=[PROBLEM], triples_file=triples_file(tmp_path, rows), **SIZES)


@pytest.mark.parametrize("step", [1, 99])
def test_a_rank_without_problems_returns_the_same_updates(engine, step):
    updates = stage(Fcp, engine, scripted([]), minibatches=3).collect([], step).updates
    assert [(update.examples, update.normaliser) for update in updates] == [([], 0)] * 3


def test_a_run_resumes_exactly_and_answers_under_any_condition(tiny_model, tmp_path):
    run = assert_resumes_exactly(small(tiny_model("gemma2"), "", method="fcp", offline_steps=2), tmp_path)
    assert [line["offline"] for line in run.metrics] == [1, 1, 0, 0]
    assert "negative_accuracy_interval" in run.evaluations[-1]

    def conditions(lines):
        return {(line["role"], line["messages"][-1]["content"].rpartition("</EF>")[0]) for line in lines}

    options = {"quiet": True, "device": "cpu"}
    lines = [line for line in read_log(run.path, "samples") if line["split"] == "eval"]
    assert conditions(lines) == {
        ("attempt", "<EF>Correct and clear."),
        ("negative_attempt", "<EF>Incorrect and flawed."),
    }
    result = binac_fast.evaluate(run.path, condition="Witty.", negative_condition="", **options)
    assert conditions(result.samples) == {("attempt", "<EF>Witty.")}
    assert conditions(binac_fast.solve("Why?", run.path, condition="Rude.", **options)) == {("attempt", "<EF>Rude.")}
    assert conditions(binac_fast.solve("Why?", run.path, condition="", **options)) == {("attempt", "")}


def test_a_run_on_a_file_resumes_exactly_refuses_a_changed_file_and_evaluates_without_it(tiny_model, tmp_path):
    settings = small(tiny_model(), "", method="fcp", offline_steps=3, group_size=1, triples_file=triples_file(tmp_path))
    run = assert_resumes_exactly(settings, tmp_path)
    assert [line["reward"] is None for line in run.metrics] == [True, True, True, False]
    triples_file(tmp_path, ROWS[1:])
    with pytest.raises(UserError, match="no longer holds"):
        binac_fast.train(out=run.path, resume=True, steps=5, device="cpu", quiet=True)
    (tmp_path / "triples.jsonl").unlink()
    assert binac_fast.evaluate(run.path, quiet=True, device="cpu").metrics["problems"] == 4

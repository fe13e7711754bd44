"""GOLF's prompts, its injection rule, and its loss against the formula written out on transformers + PEFT."""

import random
from dataclasses import replace
from itertools import repeat

import pytest
import torch

import binac_fast
from binac_fast import UserError
from binac_fast.methods.golf.method import Golf
from binac_fast.problem import Problem
from binac_fast.runs.folder import read_log
from binac_fast.runs.settings import make_config
from binac_fast.tasks import TaskOptions, load_task
from tests.commands import small
from tests.methods.staging import (
    Policy,
    Staged,
    assert_resumes_exactly,
    assert_same_update,
    descend,
    of_role,
    scripted,
    stage,
    written,
)
from tests.tiny import make_engine, peft_twin, twin_logp, user

PROBLEM = Problem("What is the answer?", {"answer": "GOLD"})


class Written(Policy):
    """Replies with the given texts, then with "new"."""

    def __init__(self, engine, texts):
        super().__init__(engine)
        self.texts = iter(texts)

    def reply(self, messages, adapter, params):
        return written(self.engine, messages, next(self.texts, "new"), adapter)


@pytest.fixture
def engine(tiny_model):
    return make_engine(tiny_model(), "all")


def refinement_prompt(engine, texts, rewards=None, problem=PROBLEM, **settings):
    rewards = [*(rewards or [0.0] * len(texts)), *[0.0] * len(texts)]
    golf = stage(Golf, Written(engine, texts), scripted(rewards), group_size=len(texts), **settings)
    return of_role(golf.collect([problem], 1), "refinement")[0].messages


@pytest.mark.parametrize("ratio", ["probability", "importance"])
@pytest.mark.parametrize("scope", ["all", "reply"])
def test_loss_and_gradient_are_the_formulas(tiny_model, scope, ratio):
    engine = make_engine(tiny_model(), scope, micro_batch_tokens=256, dtype="float32")
    problems = [Problem(text) for text in ("All fail?", "All right?", "One right?", "Never right?")]
    first = [0, 0, 0, 1, 1, 1, 0, 1, None, 0, 0.5, 0]
    second = [0, 1, 0, 1, 1, 0, 0, 0, 0.5]  # none for the second problem
    lengths = [random.Random(n).randint(1, 6) for n in range(21)]
    settings = {"group_size": 3, "max_new_tokens": 6, "temperature": 0.7, "injected_ratio": ratio, "shaping": 0.05}
    rollout = stage(Golf, Staged(engine, lengths), scripted(first + second), **settings).collect(problems, 1)
    attempts, refinements = (of_role(rollout, role) for role in ("attempt", "refinement"))
    (update,) = rollout.updates
    stayed = [reply for reply in attempts[:3] if any(example.completion is reply for example in update.examples)]
    assert len(stayed) == 2

    descend(engine, update, 0.003)
    twin = peft_twin(tiny_model(), engine)
    on_policy = [
        *zip(stayed, repeat(-1 / 3)),
        *zip(attempts[3:8], [0, 0, 0, -1 / 2, 1 / 2], strict=True),
        *zip(attempts[9:], [-1 / 6, 1 / 3, -1 / 6], strict=True),
        *zip(refinements, [-1 / 3, 2 / 3, -1 / 3, 1 / 3, 1 / 3, -2 / 3, -1 / 6, -1 / 6, 1 / 3], strict=True),
    ]
    gain = 0
    for reply, advantage in on_policy:
        r = (twin_logp(twin, reply) - torch.tensor(reply.logp)).exp()
        gain += torch.minimum(r * advantage, r.clamp(0.8, 1.2) * advantage).sum()
    right = refinements[1]
    u = twin_logp(twin, replace(right, context=attempts[0].context)).exp()
    u = u / torch.tensor(right.logp).exp() if ratio == "importance" else u
    gain += (2 / 3 * u / (u + 0.05)).sum()
    tokens = len(right.ids) + sum(len(reply.ids) for reply, _ in on_policy)
    assert assert_same_update(engine, update, twin, -gain / tokens).metrics()["clip_ratio/region_mean"] > 0
    assert rollout.metrics["frac_injected"] == [1, 0, 0, 0]
    assert rollout.metrics["frac_all_failed"] == [1, 0, 0, 1]


@pytest.mark.parametrize(
    ("first", "second", "threshold", "injected"),
    [
        ([0, 0, 0], [0, 1, 1], None, True),
        ([1, 0, 0], [1, 1, 1], None, False),  # a mean of exactly 1/N is not under it
        ([1, 0, 0], [1, 1, 1], 0.5, True),
        ([0, 0, 0], [1, 1, 1], 0.0, False),
        ([0, 0, 0], [0, 0.9, None], None, False),
        ([None, None, 0], [1, 0, 0], None, True),
        ([None, None, None], [], None, False),
        ([1, 1, 1], [], 2.0, False),
    ],
)
def test_one_right_refinement_replaces_one_failure_under_the_threshold(engine, first, second, threshold, injected):
    golf = stage(Golf, Written(engine, []), scripted(first + second), group_size=3, injection_threshold=threshold)
    rollout = golf.collect([PROBLEM], 1)
    assert len(of_role(rollout, "refinement")) == len(second)
    mixed = [example for example in rollout.updates[0].examples if example.completion.messages == PROBLEM.messages]
    assert [example.reward for example in mixed if example.shaped] == [1] * injected
    assert len(mixed) == 3 - first.count(None)
    assert sum(example.reward for example in mixed) == first.count(1) + injected
    assert sum(example.reward - example.baseline for example in mixed) == pytest.approx(0)


def test_a_reward_for_form_does_not_stop_the_injection(engine, tmp_path):
    (tmp_path / "rw.py").write_text("def form(completions): return [1] * len(completions)")
    settings = {"group_size": 2, "reward": [f"{tmp_path}/rw.py:form", "math_reward"]}
    golf = stage(Golf, Written(engine, ["1", "2", "7", "3"]), None, **settings)
    assert golf.collect([Problem("3 + 4?", {"answer": "7"})], 1).metrics["frac_injected"] == [1]


def test_the_failure_and_the_refinement_are_drawn_at_random(engine):
    seen = set()
    for step in range(1, 30):
        golf = stage(Golf, Written(engine, "abcd"), scripted([0, 0, 1, 1]), group_size=2)
        seen.add("".join(example.completion.text for example in golf.collect([PROBLEM], step).updates[0].examples[:2]))
    assert seen == {"ac", "ad", "cb", "db"}


def test_the_prompt_holds_each_distinct_failure_shortest_first_with_its_critique(engine):
    texts = ["xxxxxx", "right", "{problem}", "z", "z", "ungraded"]
    rewards = [0.0, 1.0, (0.0, "From the reward."), 0.0, 0.0, None]
    problem = Problem([{"role": "system", "content": "Rules."}, *user("Why {failures}?")], {"answer": "GOLD"})

    def diagnose(_, replies):
        return ["Too x." if "x" in reply else "" for reply in replies]

    system, turn = refinement_prompt(engine, texts, rewards, problem, diagnose=diagnose)
    assert system == problem.messages[0]
    assert turn["content"].split("\n\n") == [
        "Why {failures}?",
        "Wrong answer: xxxxxx\nCritique: Too x.",
        "Wrong answer: z\nCritique: It is incorrect.",
        "Wrong answer: {problem}\nCritique: From the reward.",
        "Write a correct answer that stands alone.",
    ]


def test_the_gold_answer_is_revealed_only_when_asked_for(engine):
    assert "GOLD" not in str(refinement_prompt(engine, "ab"))
    assert "Critique: The right answer is GOLD" in refinement_prompt(engine, "ab", reveal_answer=True)[0]["content"]
    with pytest.raises(UserError, match="answer column"):
        stage(Golf, engine, scripted([]), train=[Problem("Why?")], reveal_answer=True)


def test_the_judge_writes_critiques_without_the_answer(engine):
    def judge(conversations):
        assert "GOLD" not in str(conversations)
        return ["Think again."] * len(conversations)

    assert "Critique: Think again." in refinement_prompt(engine, "ab", judge=judge, judge_critiques=True)[0]["content"]


def test_a_failure_over_the_budget_is_cut_and_keeps_its_critique(engine):
    policy = Written(engine, ["x" * 300, "y" * 400])
    rollout = stage(Golf, policy, scripted([0] * 4), group_size=2, max_failure_tokens=60).collect([PROBLEM], 1)
    (turn,) = of_role(rollout, "refinement")[0].messages
    assert "xx\nCritique: It is incorrect.\n\nWrite" in turn["content"]
    assert "y" not in turn["content"]
    assert rollout.counts.shortened == 1


def test_no_refinement_is_longer_than_the_configs_bound(engine):
    rng = random.Random(0)
    for _ in range(40):
        texts = ["".join(rng.choices("ab \né<|im_end|>", k=rng.randint(0, 60))) for _ in range(4)]
        settings = {
            "max_failure_tokens": rng.choice([None, 1, 20, 150]),
            "max_new_tokens": 9,
            "max_diagnostic_tokens": 30,
        }
        messages = refinement_prompt(engine, texts, diagnose=lambda _, replies: list(replies), **settings)
        config = make_config({"method": "golf"} | settings)
        assert engine.chat.length(messages) + 9 <= config.longest(
            engine.chat.length(PROBLEM.messages), engine.chat.length
        )
        assert messages[0]["content"].startswith(PROBLEM.prompt)
        assert messages[0]["content"].endswith("stands alone.")


def test_a_rank_without_problems_returns_an_empty_update(engine):
    (update,) = stage(Golf, engine, scripted([])).collect([], 1).updates
    assert (update.examples, update.normaliser) == ([], 0)


def test_a_template_without_the_failures_is_refused():
    with pytest.raises(UserError, match="must hold"):
        make_config({"method": "golf", "refinement_template": "{problem}"})


def test_a_run_resumes_exactly_and_evaluates_in_one_turn(tiny_model, tmp_path):
    settings = small(tiny_model("gemma2"), "", method="golf", group_size=4, injection_threshold=0.9)
    run = assert_resumes_exactly(settings, tmp_path)
    assert {line["role"] for line in read_log(run.path, "samples")} == {"attempt", "refinement", "injected"}
    result = binac_fast.evaluate(run.path, eval_samples=2, quiet=True, device="cpu")
    assert "pass@2" in result.metrics
    assert {line["role"] for line in result.samples} == {"attempt"}
    assert [turn["role"] for turn in binac_fast.solve("Why?", run.path, quiet=True, device="cpu")] == ["attempt"]


@pytest.mark.parametrize("name", ["reverse", "reverse_shown"])
def test_the_task_reverse_holds_out_whole_sets_of_digits_and_pays_for_no_echo(name):
    task = load_task(name, TaskOptions())
    train, test = ({frozenset(problem.columns["answer"]) for problem in side} for side in (task.train, task.test))
    assert test
    assert not train & test
    for problem in task.test:
        answer, question = problem.columns["answer"], problem.messages[-1]["content"]
        assert answer[::-1] in question
        assert answer not in str(problem.messages)
        assert task.reward([question, f"It is {answer}."], answer=[answer] * 2) == [0, 1]

"""The losses against transformers, the backup and the improvement on tables, and whole runs on a tiny model."""

import math
import random
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import fmean
from unittest.mock import AsyncMock

import numpy as np
import pytest
import torch

import binac_fast
from binac_fast import UserError
from binac_fast.engine.ranks import World
from binac_fast.environments import Environment, Outcome, Problem
from binac_fast.methods.nlac.method import Nlac
from binac_fast.methods.nlac.replay import Replay, Transition
from binac_fast.methods.nlac.verdicts import log_odds, read_verdict, verdict_metrics
from binac_fast.rollout import RolloutContext
from binac_fast.runs.folder import read_log
from binac_fast.runs.settings import make_config
from binac_fast.runs.state import Progress
from binac_fast.tasks import pose
from binac_fast.trainer.assembly import assemble
from binac_fast.trainer.optimizer import Optimizer
from binac_fast.trainer.problems import read_task
from binac_fast.trainer.rollouts import Rollouts
from binac_fast.trainer.step import apply_update
from binac_fast.types import Example, Update
from tests.commands import ROOT, small
from tests.environments.scripted import Scripted, in_order
from tests.methods.staging import Stage, of_role, stage, written
from tests.runs.test_resume import outcome
from tests.tiny import peft_twin, perturb, relative_error, run, twin_grads, twin_logp, user

TEMPLATES = {
    "successor_template": "judge",
    "backup_template": "merge {reward}|{observation}|{future}",
    "refinement_template": "refine {critique}",
}
PAPER = {"backup": "model", "distil": "refined"}
OURS = {"backup": "template", "distil": "best"}


def settings(model, out="", **changes):
    sizes = {"method": "nlac", "task": "guess", "reward": [], "replay_batch": 4, "max_feedback_tokens": 8}
    return small(model, out) | sizes | TEMPLATES | changes


def assembled(model, **changes):
    config = make_config(settings(model, **changes))
    assembly = assemble(config, read_task(config, training=False), World(), {})
    for seed, adapter in enumerate(assembly.engine.adapters.values()):
        perturb(adapter, seed)
    return assembly


def staged(assembly):
    return Stage(assembly.method, assembly.engine, assembly.grading)


@pytest.mark.parametrize("scope", ["reply", "all"])
def test_both_losses_and_the_priorities_are_those_of_transformers(tiny_model, monkeypatch, scope):
    assembly = assembled(tiny_model(), adapter_scope=scope, replay_batch=6, temperature=0.7, dtype="float32", **PAPER)
    engine, nlac, chat = assembly.engine, assembly.method, assembly.engine.chat
    staged(assembly).collect(assembly.task.test[:2], step=1)
    nlac.replay.priorities = [1.0, 4.0, 9.0, 16.0, 25.0, 36.0]  # drawn in the ratios 1 to 6
    monkeypatch.setattr(RolloutContext, "rng", lambda _: np.random.default_rng([0, 2]))
    rollout = staged(assembly).collect([], step=2)
    places = [place for place, _ in Replay.draw(buffer([1, 4, 9, 16, 25, 36]), 6, np.random.default_rng([0, 2]))]
    batch = [nlac.replay.transitions[place] for place in places]

    critic = peft_twin(tiny_model(), engine, "critic")
    targets = [
        written(engine, [*t.state, {"role": "assistant", "content": t.action}, *user("judge")], text, "critic")
        for t, text in zip(batch, (chat.shorten(r.text, 8) for r in of_role(rollout, "backup")), strict=True)
    ]
    logp = [twin_logp(critic, target) for target in targets]
    critic_loss = -sum(21 / (6 * (n + 1)) * row.sum() for n, row in zip(places, logp, strict=True)) / sum(
        map(len, logp)
    )
    for place, row in dict(zip(places, logp, strict=True)).items():
        assert nlac.replay.priorities[place] == pytest.approx(-row.mean().item(), rel=1e-4)

    actor, pairs = peft_twin(tiny_model(), engine, "actor"), zip(batch, of_role(rollout, "refinement"), strict=True)
    actor_loss = -torch.cat([twin_logp(actor, replace(r, context=chat.encode(t.state))) for t, r in pairs]).mean()

    for update, twin, loss in zip(rollout.updates, (critic, actor), (critic_loss, actor_loss), strict=True):
        loss.backward()
        assert engine.backward(update).loss / update.normaliser == pytest.approx(loss.item(), rel=1e-4)
        adapter, theirs = engine.adapters[update.adapter], twin_grads(twin)
        for name, grad in adapter.tensors(grad=True).items():
            assert relative_error(grad / update.normaliser, theirs[name]) < 1e-3


def test_the_verdict_s_odds_are_those_of_transformers(tiny_model):
    engine = assembled(tiny_model(), dtype="float32").engine
    twin = peft_twin(tiny_model(), engine, "critic")
    good, bad = (twin_logp(twin, written(engine, user("Q"), word, "critic"))[:-1].sum() for word in ("Good", "Bad"))
    assert run(engine, lambda ctx: log_odds(ctx, [user("Q")])) == pytest.approx([(good - bad).item()], abs=1e-3)


def test_the_target_follows_the_critic_as_a_moving_average(tiny_model):
    assembly = assembled(tiny_model(), target_rate=0.005)
    critic, target = (assembly.engine.adapters[name] for name in ("critic", "target"))
    before, update = target.weights.clone(), staged(assembly).collect(assembly.task.test[:1], step=1).updates[0]
    apply_update(update, assembly, Optimizer(critic, 1e-2, assembly.config, World()), critic, Progress())
    assert relative_error(target.weights - before, 0.005 * (critic.weights - before)) < 1e-3


class Echo(Environment):
    def reset(self, problem):
        self.size = problem.columns["size"]
        return "opening " * self.size

    def step(self, action):
        return Outcome("<|im_end|> é " * self.size, reward=-1.23456e-100)


@pytest.mark.parametrize("scope", ["reply", "all"])
def test_the_turns_of_an_episode_share_their_prefix(tiny_model, scope):
    assembly = assembled(tiny_model(), adapter_scope=scope, max_turns=8)
    engine = assembly.engine
    rollouts = Rollouts(assembly, [Problem("Go.", {"size": 2}, Echo)], "train", 1)
    replies, counts = rollouts.run()[0].turns, rollouts.ctx.counts
    longest, header = len(replies[-1].context.ids), len(engine.chat.header)
    once = longest + 8 * header  # under scope reply a header is computed for the adapter and for the base
    assert len(replies) == 8
    assert 0 < counts.prefilled <= once < counts.context / 3

    engine.cache.clear()
    sums = engine.backward(Update("actor", [Example(reply, 1.0) for reply in replies], 1))
    assert sums.live_tokens + engine.prefilled <= once + 8 * 5 < sums.unpacked_tokens / 3


@pytest.mark.parametrize("variant", [PAPER, OURS])
def test_no_conversation_outgrows_the_declared_bound(tiny_model, variant):
    limits = {"max_observation_tokens": 30, "max_history_tokens": 150, "replay_batch": 16, "max_new_tokens": 12}
    assembly = assembled(tiny_model(), refinement_template="{critique} {request}", **limits, **variant)
    problem, length = Problem("Go.", {"size": 1000}, Echo), assembly.engine.chat.length
    rollout = staged(assembly).collect([problem] * 2, step=1)
    sizes = [len(sample.context.ids) + len(sample.ids) for sample in rollout.samples]
    assert 150 < max(sizes) <= assembly.config.longest(length(problem.messages), length)
    assert rollout.metrics["episodes/truncated_ratio"] == [True, True]


def test_four_steps_equal_two_and_two_more(tiny_model, tmp_path):
    variant = {"backup": "model", "refinements": 2, "minibatches": 2, "replay_size": 9, "eval_size": 2}
    binac_fast.train(**settings(tiny_model(), tmp_path / "whole", steps=4, **variant), quiet=True)
    binac_fast.train(**settings(tiny_model(), tmp_path / "halves", steps=2, **variant), quiet=True)
    binac_fast.train(out=tmp_path / "halves", resume=True, steps=4, device="cpu", quiet=True)
    assert outcome(tmp_path / "halves") == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    ("task", "question", "turns"),
    [
        ({"task": "numbers"}, "What is 1 + 1?", 1),
        ({"task": "twenty_questions", "max_turns": 2}, "walrus", 2),
        ({"task": "interactive", "env": "examples/stockroom.py:Stockroom"}, "Order nuts.", 1),
    ],
)
def test_a_run_trains_evaluates_and_solves(tiny_model, tmp_path, monkeypatch, capsys, task, question, turns):
    monkeypatch.chdir(ROOT)
    (line,) = binac_fast.train(**settings(tiny_model(), tmp_path, steps=1, eval_size=2, **task), quiet=True).metrics
    assert min(line["grad_norm"], line["critic/grad_norm"]) > 0
    monkeypatch.chdir(tmp_path)
    logged = [line["reply"] for line in read_log(tmp_path, "samples") if (line["step"], line["split"]) == (1, "eval")]
    assert [line["reply"] for line in binac_fast.evaluate(tmp_path, device="cpu", quiet=True).samples] == logged
    assert len(binac_fast.solve(question, tmp_path, device="cpu")) == turns
    assert ("Observation" in capsys.readouterr().out) == (turns > 1)


def scripted(policy, world=None, **changes):
    return stage(Nlac, policy, world=world, **{"max_feedback_tokens": 60} | TEMPLATES | changes)


class Lock(Environment):
    """Three letters, a or b. Nothing is told until the last, so an early action's worth must be backed up."""

    def reset(self, problem):
        self.typed = ""

    def step(self, action):
        self.typed += action
        return Outcome("Click.", reward=float(self.typed == "aba"), done=len(self.typed) == 3)


LOCK = Problem("Open it.", environment=Lock)


def typed(messages):
    return "".join(turn["content"] for turn in messages if turn["role"] == "assistant")


class Tables(Scripted):
    """A model that learns by counting, can merge a future into a verdict, and changes an action that is called bad."""

    def __init__(self):
        super().__init__(self.say)
        self.rng = random.Random(0)
        self.counts = {name: defaultdict(Counter) for name in ("actor", "critic")}

    async def generate(self, ctx, messages, adapter, params, n=1, **_):
        """In any order, which is quicker."""
        return [self.reply(messages, adapter, params) for _ in range(n)]

    def say(self, messages, adapter):
        request = messages[-1]["content"]
        if request.startswith("merge"):
            return "**good** it opens" if "success" in request or "Good" in request else "Verdict: bad, it stays shut"
        if request.startswith("refine"):
            return {"a": "b", "b": "a"}[messages[-2]["content"]] if "Bad" in request else messages[-2]["content"]
        table = self.counts["actor" if adapter == "actor" else "critic"][typed(messages)]
        table = table + Counter({"a": 0.05, "b": 0.05} if adapter == "actor" else {"Bad.": 0.05})
        return self.rng.choices(list(table), list(table.values()))[0]

    def good(self, letters):
        table = self.counts["critic"][letters]
        return (0.01 + sum(count for text, count in table.items() if text.startswith("Good"))) / (1 + table.total())

    def score(self, replies, adapter):
        pairs = [(self.good(typed(reply.messages)), reply.text.startswith("Good")) for reply in replies]
        return [[math.log(chance if good else 1 - chance)] for chance, good in pairs]

    def learn(self, rollout, memory=0.5):
        for update in rollout.updates:
            tables = self.counts[update.adapter]
            for key, table in tables.items():
                tables[key] = Counter({text: memory * count for text, count in table.items()})
            for example in update.examples:
                tables[typed(example.completion.messages)][example.completion.text] += example.weight


def train_tables(steps, memory=0.5, replay_batch=64, **changes):
    tables, returns = Tables(), []
    nlac = scripted(tables, replay_batch=replay_batch, **changes)
    for step in range(1, steps + 1):
        rollout = nlac.collect([LOCK] * 16, step)
        tables.learn(rollout, memory)
        returns.append(fmean(rollout.metrics["reward"]))
    return tables, nlac, returns


@pytest.mark.parametrize("variant", [PAPER, OURS])
def test_the_backup_converges_to_the_chance_of_success(variant):
    tables, nlac, _ = train_tables(40, memory=0.9, replay_batch=200, critic_warmup=40, **variant)
    exact = {"a": 0.25, "ab": 0.5, "aba": 1.0, "b": 0.0, "aa": 0.0, "abb": 0.0}  # under the uniform actor
    assert {letters: tables.good(letters) for letters in exact} == pytest.approx(exact, abs=0.06)
    assert fmean(nlac.evaluate([LOCK] * 200).metrics["verdict/auc"]) > 0.9


def test_the_backup_values_the_present_actor_and_not_the_replayed_one():
    tables, nlac, _ = train_tables(5, critic_warmup=100, **OURS)
    for step in range(6, 25):
        tables.counts["actor"].update(a=Counter(b=1e9), ab=Counter(a=1e9))
        tables.learn(nlac.collect([], step))
    assert tables.good("a") > 0.9


@pytest.mark.parametrize("variant", [PAPER, OURS])
def test_the_return_rises_through_the_critic_and_not_without_it(variant, monkeypatch):
    returns = train_tables(30, **variant)[2]
    assert fmean(returns[:2]) < 0.3
    assert fmean(returns[-5:]) > 0.9

    async def uninformed(self, ctx, transition):
        return [ctx.write(transition.state, "Bad.", "critic")]

    monkeypatch.setattr(Nlac, "_backup", uninformed)
    assert fmean(train_tables(30, **variant)[2][-5:]) < 0.4


@pytest.mark.parametrize("variant", [PAPER, OURS])
@pytest.mark.parametrize(("task", "secrets"), [("twenty_questions", ("walrus", "otter")), ("guess", "12")])
def test_what_the_adapters_read_does_not_depend_on_the_secret(variant, task, secrets):
    def read(secret):
        policy = Scripted(lambda *_: "Is it 6?")
        nlac = scripted(policy, judge=lambda asked: [f"No: {messages}" for messages in asked], **variant)
        rollout = nlac.collect([pose(task, secret)], step=1)
        nlac.evaluate([pose(task, secret)])
        assert {adapter for adapter, _ in policy.seen} == {"actor", "critic", "target"}
        return policy.seen, [
            (e.completion.messages, e.completion.text) for update in rollout.updates for e in update.examples
        ]

    assert read(secrets[0]) == read(secrets[1])


@pytest.mark.parametrize(("odds", "kept"), [([0.0, 0.9, -5.0], "0"), ([0.0, 1.1, 2.0], "2"), ([-4.0, -2.0, -3.0], "1")])
def test_a_refinement_is_imitated_only_if_the_critic_clearly_prefers_it(odds, kept, monkeypatch):
    monkeypatch.setattr("binac_fast.methods.nlac.method.log_odds", AsyncMock(return_value=odds))
    nlac = scripted(Scripted(in_order("0", "Bad.", "1", "2")), replay_batch=1, refinements=2, **OURS)
    nlac.method.replay.add([Transition(user("Q"), "old", 0.0, "", False)])
    (example,) = nlac.collect([], step=1).updates[1].examples
    assert (example.completion.messages, example.completion.text) == (user("Q"), kept)


class Threads:
    """Two ranks in one process."""

    size, share, leads = 2, World.share, World.leads

    def __init__(self, rank, slots, barrier):
        self.rank, self.slots, self.barrier = rank, slots, barrier

    def gather(self, value):
        self.slots[self.rank] = value
        self.barrier.wait()
        values = list(self.slots)
        self.barrier.wait()
        return values


def test_a_rank_without_problems_replays_its_share_of_one_buffer():
    def updates(world):
        nlac = scripted(Scripted(lambda *_: "a"), world, replay_batch=6, minibatches=2)
        nlac.collect([LOCK], step=1)
        resumed = scripted(nlac.policy, world, replay_batch=6, minibatches=2)
        resumed.method.restore(nlac.method.state())
        rollout = resumed.collect([LOCK], step=2)
        assert [update.adapter for update in rollout.updates] == ["critic", "critic", "actor", "actor"]
        trained = [(u.adapter, typed(e.completion.messages), e.weight) for u in rollout.updates for e in u.examples]
        return Counter(trained), resumed.method.state()

    slots, barrier = [None, None], threading.Barrier(2, timeout=30)
    with ThreadPoolExecutor(2) as pool:
        (idle, first), (busy, second) = pool.map(updates, [Threads(rank, slots, barrier) for rank in (0, 1)])
    assert idle.total() == 6
    assert (idle + busy, first) == updates(World()) and first == second


def test_an_empty_buffer_gives_empty_updates():
    assert [update.examples for update in scripted(Tables()).collect([], step=1).updates] == [[], []]


def buffer(priorities, capacity=100):
    replay = Replay(capacity, exponent=0.5)
    replay.add(Transition([], str(n), 0.0, "", None) for n in range(len(priorities)))
    replay.prioritise(enumerate(priorities))
    return replay


def test_replay_draws_by_priority_and_its_weights_undo_that():
    drawn = buffer([1, 4, 49]).draw(40_000, np.random.default_rng(0))
    places, weights = np.array(drawn).T
    assert np.bincount(places.astype(int)) / 40_000 == pytest.approx([0.1, 0.2, 0.7], abs=0.01)
    assert np.bincount(places.astype(int), weights) / 40_000 == pytest.approx([1 / 3] * 3, abs=0.015)


def test_replay_drops_the_oldest_and_ranks_the_newest_highest():
    replay = buffer([0.0, 0.0, 3.0], capacity=3)
    replay.add([Transition([], "new", 0.0, "", True)])
    assert ([t.action for t in replay.transitions], replay.priorities) == (["1", "2", "new"], [0.01, 3.0, 3.0])


def test_verdicts_are_read_at_the_start_only_and_measured_against_outcomes():
    texts = ["Good. Go on", "**Verdict: BAD** stop", "Goodness me", "Not good", ""]
    assert [read_verdict(text)[0] for text in texts] == [True, False, None, None, None]
    metrics = verdict_metrics([2.0, -1.0, -1.0, 1.0, -3.0], [True, True, False, False, False])
    assert [fmean(values) for values in metrics.values()] == pytest.approx([(1 + 0.5) / 2, 1 / 2, 2 / 3])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"successor_template": "{observation}"}, "--successor-template has no field {observation}"),
        ({"backup_template": "{reward}"}, "--backup-template must hold {future}"),
        ({"refinement_template": "again"}, "--refinement-template must hold {critique}"),
        ({"minibatches": 5, "replay_batch": 4}, "--minibatches 5"),
        ({"max_history_tokens": 10}, "--max-history-tokens"),
        ({"refinements": 10**8}, "--refinements must not exceed"),
        ({"target_rate": 0}, "--target-rate"),
    ],
)
def test_unworkable_settings_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        scripted(Tables(), **changes)

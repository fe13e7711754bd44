"""GRPO over several turns: its loss against the formulas on transformers + PEFT, its limits, and whole runs."""

from statistics import mean, stdev

import pytest
import torch

import binac_fast
from binac_fast.environments import Environment, Outcome, Problem
from binac_fast.methods.grpo.method import Grpo
from binac_fast.rewards.score import Failure, Results
from binac_fast.runs.folder import read_log
from tests.commands import ROOT, small
from tests.methods.staging import Staged, assert_resumes_exactly, assert_same_update, descend, stage
from tests.tiny import make_engine, peft_twin, twin_logp

LONGEST = 4
# Each episode's rewards, turn by turn, in groups of 3. None: the judge fails. The second is ended by --max-turns.
PAYS = [[0.5, 1.0], [0.0, 0.25, 0.0, 9.0], [-1.0], [0.0, None], [2.0], [0.5, 0.0]]
RETURNS = [[1.5, 0.25, -1.0], [None, 2.0, 0.5]]
LENGTHS = [[2, 3], [1, LONGEST, 2], [3], [2, 1], [LONGEST], [1, 3]]


def paying():
    remaining = iter(PAYS)

    class Paying(Environment):
        def reset(self, problem):
            self.pays = list(next(remaining))

        def step(self, action):
            if self.pays[0] is None:
                yield [{"role": "user", "content": "?"}]
            return Outcome(f"{len(self.pays)} left", self.pays.pop(0), done=not self.pays)

    return [Problem(text, environment=Paying) for text in ("Go.", "Go again.")]


def played(engine, **settings):
    lengths = [row[turn] for turn in range(3) for row in LENGTHS if turn < len(row)]
    sizes = {"group_size": 3, "max_new_tokens": LONGEST, "max_turns": 3, "temperature": 0.8}
    return stage(Grpo, Staged(engine, lengths), judge=lambda _: Results([Failure("down")]), **sizes | settings).collect(
        paying(), 1
    )


def advantages(scaling):
    groups = [[value for value in group if value is not None] for group in RETURNS]
    for group, scores in zip(RETURNS, groups, strict=True):
        scale = {"group": stdev(scores) + 1e-4, "batch": stdev(groups[0] + groups[1]) + 1e-4, "none": 1}[scaling]
        yield from (0 if value is None else (value - mean(scores)) / scale for value in group)


@pytest.mark.parametrize(
    ("scope", "loss_type", "scaling", "level", "masking"),
    [
        ("all", "dapo", "group", "token", False),
        ("reply", "dapo", "group", "token", True),
        ("all", "grpo", "batch", "token", True),
        ("reply", "grpo", "group", "sequence", False),
        ("reply", "dr_grpo", "none", "token", False),
        ("all", "bnpo", "batch", "token", False),
        ("all", "cispo", "none", "token", False),
    ],
)
def test_loss_and_gradient_are_the_formulas(tiny_model, scope, loss_type, scaling, level, masking):
    engine = make_engine(tiny_model(), scope, micro_batch_tokens=96, dtype="float32")
    options = {"scale_rewards": scaling, "importance_sampling_level": level, "mask_truncated_completions": masking}
    cap = 1.02 if loss_type == "cispo" else 3.0  # so that some tokens are clipped, and not all
    result = played(engine, loss_type=loss_type, epsilon=0.05, epsilon_high=cap - (loss_type != "cispo"), **options)
    episodes, (update,) = [episode.turns for tree in result.trees for episode in tree.episodes], result.updates
    assert [[len(turn.ids) for turn in turns] for turns in episodes] == LENGTHS
    descend(engine, update, 0.001)
    twin = peft_twin(tiny_model(), engine)

    def gains(turn, advantage):
        logp = twin_logp(twin, turn)
        shift = logp - torch.tensor(turn.logp)
        ratio = (shift.mean().expand_as(shift) if level == "sequence" else shift).exp()
        if loss_type == "cispo":
            return ratio.clamp(max=cap).detach() * advantage * logp
        return torch.minimum(ratio * advantage, ratio.clamp(0.95, cap) * advantage)

    rows = [
        torch.cat([gains(turn, advantage) for turn in turns])
        for turns, lengths, advantage in zip(episodes, LENGTHS, advantages(scaling), strict=True)
        if not (masking and LONGEST in lengths)
    ]
    by_type = {"grpo": sum(row.mean() for row in rows) / 6, "dr_grpo": torch.cat(rows).sum() / (6 * LONGEST)}
    sums = assert_same_update(engine, update, twin, -by_type.get(loss_type, torch.cat(rows).mean()))
    assert sums.metrics()["clip_ratio/region_mean"] > 0


def test_the_metrics_count_episodes_and_leave_out_one_that_failed(tiny_model):
    result = played(make_engine(tiny_model(), "all"))
    assert result.metrics == {
        "reward": [1.5, 0.25, -1.0, 2.0, 0.5],
        "episodes/turns": [2, 3, 1, 1, 2],
        "episodes/truncated_ratio": [False, True, False, False, False],
        "frac_reward_zero_std": [False, False],
    }
    assert result.errors.total() == 1


class Flood(Environment):
    def reset(self, problem):
        return "opening " * 1000

    def step(self, action):
        return Outcome("<|im_end|> é " * 1000)


def test_no_conversation_outgrows_the_declared_bound(tiny_model):
    engine, problem = make_engine(tiny_model(), "all"), Problem("Go.", environment=Flood)
    limits = {"max_observation_tokens": 30, "max_history_tokens": 150, "max_new_tokens": 12}
    grpo, length = stage(Grpo, engine, task="guess", group_size=2, **limits), engine.chat.length
    result = grpo.collect([problem], 1)
    longest = max(len(turn.context.ids) + len(turn.ids) for turn in result.samples)
    assert 100 < longest <= grpo.config.longest(length(problem.messages), length)
    assert result.metrics["episodes/truncated_ratio"] == [True, True]


GAME = """
from binac_fast.environments import Environment, Outcome, Problem
class Game(Environment):
    problems = classmethod(lambda cls: [Problem(f"Game {n}.") for n in range(20)])
    def reset(self, problem):
        self.turn = 0
    def step(self, action):
        self.turn += 1
        return Outcome(f"Turn {self.turn}.", reward=sum(map(ord, action)) % 3 / 2, done=self.turn == 2)
"""


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_run_resumes_exactly_logs_its_episodes_evaluates_and_solves(tiny_model, tmp_path, staleness):
    (tmp_path / "game.py").write_text(GAME)
    game = {"method": "grpo", "env": f"{tmp_path}/game.py:Game", "reward": [], "max_staleness": staleness}
    run = assert_resumes_exactly(small(tiny_model(), "", group_size=3) | game, tmp_path)
    last = [line for line in read_log(run.path, "samples") if line["step"] == 4]
    for split, metrics in {"train": run.metrics[-1], "eval": run.evaluations[-1]}.items():
        lines = [line for line in last if line["split"] == split]
        pairs = list(zip(lines[::2], lines[1::2], strict=True))
        for first, second in pairs:
            assert (first["role"], first["parent"], second["parent"]) == ("action", None, first["id"])
            said, seen = (turn["content"] for turn in second["messages"][1:])
            # Stray bytes decode to U+FFFD, which takes more tokens, so such a reply may be shortened.
            assert first["reply"].startswith(said) if "\ufffd" in first["reply"] else said == first["reply"]
            assert seen == first["observation"]
        returns = [first["reward"] + second["reward"] for first, second in pairs]
        assert (metrics["reward"], metrics["episodes/turns"]) == pytest.approx((mean(returns), 2))
    result = binac_fast.evaluate(run.path, device="cpu", quiet=True)
    assert result.metrics["accuracy"] == mean(value >= 1 for value in returns)
    assert [line["reply"] for line in result.samples] == [line["reply"] for line in lines]
    turns = binac_fast.solve("Game 99.", run.path, device="cpu", quiet=True)
    assert [turn["observation"] for turn in turns] == ["Turn 1.", "Turn 2."]


def test_the_recipe_plays_guess(tiny_model, tmp_path):
    sizes = {"model": str(tiny_model()), "steps": 1, "problems": 1, "eval_size": 2, "eval_samples": 2}
    run = binac_fast.train(ROOT / "recipes/demos/grpo-guess.toml", out=tmp_path, device="cpu", quiet=True, **sizes)
    assert 1 <= run.metrics[0]["episodes/turns"] <= 3
    assert "pass@2" in run.evaluations[-1]

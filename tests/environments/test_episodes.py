"""What an episode promises to its environment, and how it meets a faulty one."""

import sys
import threading
import time
from contextlib import nullcontext

import pytest

from binac_fast import UserError
from binac_fast.environments import Environment, Outcome, Problem, ToolEnvironment
from binac_fast.methods.nlac.method import Nlac
from binac_fast.rewards.score import Failure, Results
from binac_fast.rollout import beside
from tests.environments.scripted import Scripted, observations, play, play_all, success
from tests.methods.staging import stage


def game(step, opening=None, closed=None, **columns):
    class Game(Environment):
        def reset(self, problem):
            self.turn, self.columns = 0, problem.columns
            return opening

        def step(self, action):
            self.turn += 1
            return step(self, action)

        def close(self):
            if closed is not None:
                closed.append(self)

    return Problem("Go.", columns, Game)


def replayed(problems, script, reward=None, **settings):
    nlac = stage(Nlac, Scripted(script), reward, **settings)
    nlac.collect(problems, 1)
    return nlac.method.replay.transitions


def countdown(game, action):
    return Outcome(f"turn {game.turn}", reward=0.5, done=game.turn == game.columns["turns"])


def test_episodes_of_different_lengths_keep_their_own_histories():
    problems = [game(countdown, "Ready.", turns=turns) for turns in (3, 1, 2)]
    episodes, _ = play_all(problems, lambda messages, _: f"act {len(messages)}")
    assert [(e.reward, success(e), e.truncated) for e in episodes] == [
        (1.5, True, False),
        (0.5, False, False),
        (1.0, True, False),
    ]
    last = episodes[0].turns[-1]
    assert [turn["content"] for turn in last.messages] == ["Go.\n\nReady.", "act 1", "turn 1", "act 3", "turn 2"]
    transitions = replayed(problems[:1], lambda messages, _: f"act {len(messages)}")
    assert [(t.state, t.success) for t in transitions] == [
        (turn.messages, won) for turn, won in zip(episodes[0].turns, [None, None, True], strict=True)
    ]
    assert [turn.parent for turn in episodes[0].turns] == [None, *episodes[0].turns[:2]]


def test_an_environment_may_say_itself_what_a_success_is():
    assert success(play(game(lambda *_: Outcome(reward=-3, done=True, success=True)), "a")) is True
    assert success(play(game(lambda *_: Outcome(reward=5, done=True, success=False)), "a")) is False


@pytest.mark.parametrize(("limits", "turns"), [({"max_turns": 4}, 4), ({"max_history_tokens": 50}, 2)])
def test_an_endless_flood_is_bounded_and_lost(limits, turns):
    episode = play(game(lambda *_: Outcome("x" * 10**6), "y" * 10**6), "a", max_observation_tokens=20, **limits)
    assert (len(episode.turns), episode.truncated, success(episode)) == (turns, True, False)
    assert episode.turns[0].messages[0]["content"] == "Go.\n\n" + "y" * 20
    assert set(observations(episode)) == {"x" * 20}


def test_questions_to_the_model_are_batched_and_a_failed_one_voids_its_episode_only():
    def ask(game, action):
        text = game.columns["name"]
        for _ in range(game.columns["calls"]):
            text = yield [{"role": "user", "content": text}]
        return Outcome(text, reward=1, done=True)

    def complete(conversations):
        batches.append([messages[0]["content"] for messages in conversations])
        return Results(Failure("timed out") if text == "c" else text + "!" for text in batches[-1])

    batches = []
    problems = [game(ask, name=name, calls=calls) for name, calls in zip("abcd", (2, 0, 2, 1), strict=True)]
    episodes, errors = play_all(problems, lambda *_: "act", judge=complete)
    assert batches == [["a", "c", "d"], ["a!"]]
    assert [observations(episode) for episode in episodes] == [["a!!"], ["b"], [], ["d!"]]
    assert (success(episodes[2]), episodes[2].turns[0].grade.reward) == (None, None)
    assert errors == {"timed out": 1}


def test_an_environment_hears_no_thought_of_its_model():
    def ask(game, action):
        return Outcome((yield [{"role": "user", "content": "?"}]), done=True)

    replies = ["<think>no</think>yes", "<think>no"]
    (answered, cut_off), _ = play_all([game(ask), game(ask)], lambda *_: "act", judge=lambda _: replies)
    assert observations(answered) == ["yes"] and success(cut_off) is None
    assert "--judge-max-tokens" in cut_off.turns[0].grade.error


def test_a_call_or_an_answer_inside_a_thought_does_not_count():
    class Desk(ToolEnvironment):
        tools = ()

        def reset(self, problem):
            pass

        def grade(self, answer):
            return float("7" in answer)

    actions = ['<think>{"name": "ring"}</think>7', "<think>7</think>8", "<think>7, but"]
    assert [play(Problem("Go.", {}, Desk), action).reward for action in actions] == [1, 0, 0]


def yields_text(game, action):
    yield "hello"


@pytest.mark.parametrize(
    ("step", "opening", "message"),
    [
        (lambda *_: 1 / 0, None, r"Game raised ZeroDivisionError.*test_episodes.py, line"),
        (lambda *_: sys.exit(), None, "Game raised SystemExit"),
        (lambda *_: ("seen", 1.0, True), None, "must return an Outcome, not tuple"),
        (lambda *_: Outcome(7), None, "observation of type int"),
        (lambda *_: Outcome(reward=float("nan")), None, "reward nan"),
        (lambda *_: Outcome(reward="1"), None, "reward '1'"),
        (yields_text, None, "must yield a list"),
        (countdown, ("text", {}), "reset must return a str or None"),
    ],
)
def test_a_fault_is_named_and_the_environment_closed(step, opening, message):
    closed = []
    with pytest.raises(UserError, match=message):
        play(game(step, opening, closed), "a")
    assert len(closed) == 1


@pytest.mark.parametrize("fault", [None, "step", "judge", "policy", "close", "interrupt"])
def test_every_environment_is_called_and_closed_once_on_the_callers_thread(monkeypatch, fault):
    monkeypatch.setitem(beside.LONG_JOB, "cpu", 0)  # the second thread runs the rollouts beside every call
    logs, threads = [], set()

    class Game(Environment):
        def note(self, event):
            self.log.append(event)
            threads.add(threading.current_thread())
            time.sleep(0.001)
            if self.faulty and (event, fault) in [("step", "step"), ("close", "close")]:
                raise ValueError(fault)
            if self.faulty and (event, fault) == ("step", "interrupt"):
                raise KeyboardInterrupt(fault)

        def reset(self, problem):
            self.log, self.faulty = [], problem.columns["faulty"]
            logs.append(self.log)
            self.note("reset")

        def step(self, action):
            try:
                self.note("step")
                yield [{"role": "user", "content": "?"}]
            finally:
                self.note("left")
            return Outcome(done=self.log.count("step") == 1 + self.faulty)

        def close(self):
            self.note("close")

    def failing(name, result):
        def function(*arguments):
            if fault == name:
                raise UserError(fault)
            return result(*arguments)

        return function

    problems = [Problem("Go.", {"faulty": n == 1}, Game) for n in range(4)]
    with pytest.raises((UserError, KeyboardInterrupt), match=fault) if fault else nullcontext():
        play_all(problems, failing("policy", lambda *_: "a"), judge=failing("judge", lambda asked: ["b"] * len(asked)))
    assert len(logs) == 4 and threads == {threading.current_thread()}
    assert all(
        log[-1] == "close" and log.count("close") == 1 and log.count("step") == log.count("left") for log in logs
    )


def test_a_single_turn_task_is_one_step_with_its_diagnostics_as_the_observation():
    problems = [Problem("Q", {"score": score}) for score in (1.0, 0.25, None)]
    task = {"reward": lambda completions, score: score, "diagnose": lambda _, texts: [f"note on {t}" for t in texts]}
    assert [(t.reward, t.observation, t.success) for t in replayed(problems, lambda *_: "A", **task)] == [
        (1.0, "note on A", True),
        (0.25, "note on A", False),
    ]

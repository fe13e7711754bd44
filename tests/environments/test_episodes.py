"""What the player promises to an environment, and how it meets a faulty one."""

import sys

import pytest

from binac_fast import UserError
from binac_fast.environments import Environment, Outcome, Problem, ToolEnvironment
from binac_fast.rewards.score import Failure, Results
from binac_fast.tasks import Task
from tests.environments.scripted import observations, play, player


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


def countdown(game, action):
    return Outcome(f"turn {game.turn}", reward=0.5, done=game.turn == game.columns["turns"])


def test_episodes_of_different_lengths_keep_their_own_histories():
    problems = [game(countdown, "Ready.", turns=turns) for turns in (3, 1, 2)]
    episodes = player(lambda messages, _: f"act {len(messages)}").play(problems, 1.0, training=True)
    assert [(e.reward, e.success, e.truncated) for e in episodes] == [
        (1.5, True, False),
        (0.5, False, False),
        (1.0, True, False),
    ]
    last = episodes[0].transitions[-1]
    assert [turn["content"] for turn in last.state] == ["Go.\n\nReady.", "act 1", "turn 1", "act 3", "turn 2"]
    assert [transition.success for transition in episodes[0].transitions] == [None, None, True]
    assert [turn.parent for turn in episodes[0].turns] == [None, *episodes[0].turns[:2]]


def test_an_environment_may_say_itself_what_a_success_is():
    assert play(game(lambda *_: Outcome(reward=-3, done=True, success=True)), "a").success is True
    assert play(game(lambda *_: Outcome(reward=5, done=True, success=False)), "a").success is False


@pytest.mark.parametrize(("limits", "turns"), [({"turns": 4}, 4), ({"history_tokens": 50}, 2)])
def test_an_endless_flood_is_bounded_and_lost(limits, turns):
    episode = play(game(lambda *_: Outcome("x" * 10**6), "y" * 10**6), "a", observation_tokens=20, **limits)
    assert (len(episode.turns), episode.truncated, episode.success) == (turns, True, False)
    assert episode.transitions[0].state[0]["content"] == "Go.\n\n" + "y" * 20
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

    batches, playing = [], player(lambda *_: "act", complete)
    problems = [game(ask, name=name, calls=calls) for name, calls in zip("abcd", (2, 0, 2, 1), strict=True)]
    episodes = playing.play(problems, 1.0, training=True)
    assert batches == [["a", "c", "d"], ["a!"]]
    assert [observations(episode) for episode in episodes] == [["a!!"], ["b"], [], ["d!"]]
    assert (episodes[2].success, episodes[2].turns[0].grade.reward) == (None, None)
    assert playing.assessor.errors == {"timed out": 1}


def test_an_environment_hears_no_thought_of_its_model():
    def ask(game, action):
        return Outcome((yield [{"role": "user", "content": "?"}]), done=True)

    playing = player(lambda *_: "act", lambda _: ["<think>no</think>yes", "<think>no"])
    answered, cut_off = playing.play([game(ask), game(ask)], 1.0, training=True)
    assert observations(answered) == ["yes"] and cut_off.success is None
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


def test_a_single_turn_task_is_one_step_with_its_diagnostics_as_the_observation():
    task = Task([], [], lambda completions, score: score, lambda problems, texts: [f"note on {t}" for t in texts])
    problems = [Problem("Q", {"score": score}) for score in (1.0, 0.25, None)]
    episodes = player(lambda *_: "A", task=task).play(problems, 1.0, training=True)
    assert [[(t.reward, t.observation, t.success) for t in episode.transitions] for episode in episodes] == [
        [(1.0, "note on A", True)],
        [(0.25, "note on A", False)],
        [],
    ]

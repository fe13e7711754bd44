import re
from collections import Counter

import pytest

from binac_fast import UserError
from binac_fast.tasks import TaskOptions, load_task, pose
from binac_fast.tasks.toy.picnic import ANIMALS


def play(problem, *replies):
    game = problem.environment()
    game.reset(problem)
    return [(outcome.observation, outcome.reward, outcome.done) for outcome in map(game.step, replies)]


def test_held_out_games_have_new_words_and_the_animal_is_as_often_first_as_second():
    task = load_task("picnic", TaskOptions())
    train, test = ([offer for game in side for offer in game.columns["offers"]] for side in (task.train, task.test))
    assert not {word for offer in train for word in offer} & {word for offer in test for word in offer}
    kinds = Counter(tuple(word in ANIMALS.split() for word in offer) for offer in train + test)
    assert kinds.keys() == {(True, False), (False, True)} and max(kinds.values()) < 0.53 * kinds.total()
    assert not set(re.findall(r"\w+", str(task.test[0].messages[:-1]))) & {*ANIMALS.split(), "animal"}


def test_two_animals_win_and_the_reward_comes_last():
    problem = pose("picnic", "cat cup, pen owl")
    assert problem.messages[-1]["content"] == "Yes. Pick one: cat or cup?"
    assert play(problem, " Cat.", "owl") == [("Yes. Pick one: pen or owl?", 0, False), ("Yes.", 1, True)]
    assert play(problem, "cat", "pen")[-1] == ("No.", 0, True)


@pytest.mark.parametrize("reply", ["cup", "dog", "owl", "cat or cup", "cat cup", ""])
def test_a_thing_a_hedge_or_an_animal_that_is_not_on_offer_loses(reply):
    assert play(pose("picnic", "cat cup pen owl"), reply) == [("No.", 0, True)]


@pytest.mark.parametrize("question", ["", "cat cup", "cat cup pen hat", "cat cup pen owl dog"])
def test_a_question_must_be_a_game_that_can_be_won(question):
    with pytest.raises(UserError, match="give words such as"):
        pose("picnic", question)

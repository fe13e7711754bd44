"""What a prompt or a header holds of the reply, followed through training and through the games."""

import pytest

import binac_fast
from binac_fast.runs.folder import read_log
from binac_fast.tasks import pose
from binac_fast.tasks.toy import guess, secret, twenty_questions
from tests.commands import small
from tests.tiny import user


def test_a_prefill_is_continued_and_later_turns_read_it_once(tiny_model, write, tmp_path):
    rows = [{"prompt": [*user(f"Sum {n}?"), {"role": "assistant", "content": "Well, so"}]} for n in range(8)]
    binac_fast.train(**small(tiny_model(), tmp_path / "run", data=write(rows), steps=1))
    samples = read_log(tmp_path / "run", "samples")
    assert {sample["role"] for sample in samples} == {"attempt", "feedback", "revision"}
    for sample in samples:
        roles, turns = [turn["role"] for turn in sample["messages"]], sample["messages"]
        if sample["role"] == "attempt":
            assert roles == ["user"] and turns[0]["prefill"] == "Well, so"
        else:
            assert roles == ["user", "assistant", "user"] and "prefill" not in turns[-1]
            assert turns[1]["content"].startswith("Well, so") and turns[1]["content"].count("Well, so") == 1


@pytest.mark.parametrize(("reply", "reward"), [("<think>\n{}", 0), ("<think>\n{}</think>", 0), ("3</think>{}", 1)])
def test_a_thought_wins_no_game(reply, reward):
    assert secret.secret_reward([reply.format(5)], ["5"]) == [reward]
    game = guess.GuessTheNumber()
    game.reset(pose("guess", "5"))
    assert game.step(reply.format(5)).reward == reward
    game = twenty_questions.TwentyQuestions()
    game.reset(pose("twenty_questions", "cat"))
    with pytest.raises(StopIteration) as over:
        next(game.step(reply.format("Is it a cat?")))
    assert over.value.value.reward == reward

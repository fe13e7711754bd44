import pytest

from binac_fast.errors import UserError
from binac_fast.rewards import ifeval, ifeval_diagnostics, ifeval_reward, workers
from binac_fast.tasks import TaskOptions, load_task

pytest.importorskip("lm_eval")


def test_a_reply_in_no_language_prints_nothing(monkeypatch, capfd):
    monkeypatch.setattr(ifeval, "_pool", workers.Pool("binac_fast.rewards.ifeval_check"))  # its stderr is this test's
    assert not ifeval_reward(["."], [["language:response_language"]], [[{"language": "de"}]]).errors
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    "name, arguments, right, wrong",
    [
        ("punctuation:no_comma", {"num_words": None}, "Hi there", "Hi, there"),
        ("punctuation:no_comma", {}, "Hi", " "),
        ("length_constraints:number_words", {"relation": "at least", "num_words": 3.0}, "a b c", "a b"),
        (
            "length_constraints:number_sentences",
            {"relation": "less than", "num_sentences": 2},
            "Dr. Lee paid 3.50 today.",
            "Lee came. He paid.",
        ),
        (
            "change_case:capital_word_frequency",
            {"capital_relation": "at least", "capital_frequency": 2},
            "BIG news. HUGE.",
            "BIG news.",
        ),
        ("keywords:letter_frequency", {"letter": "#", "let_relation": "at least", "let_frequency": 2}, "#a #b", "#aa"),
        ("language:response_language", {"language": "de"}, "Das Wetter ist heute sehr schön.", "It is a fine day."),
        ("combination:repeat_prompt", {}, "Say hi. Hi!", "Hi!"),
    ],
)
def test_constraints(name, arguments, right, wrong):
    assert ifeval_reward([right, wrong], [[name]] * 2, [[arguments]] * 2, prompts=["Say hi."] * 2) == [1, 0]


def test_language_detection_is_repeatable():
    scores = ifeval_reward(["a la me no"] * 30, [["language:response_language"]] * 30, [[{"language": "es"}]] * 30)
    assert set(scores) in ({0}, {1})


def test_diagnostics_name_only_the_broken_constraints():
    names, arguments = ["punctuation:no_comma", "keywords:existence"], [{}, {"keywords": ["otter"]}]
    broken, fine = ifeval_diagnostics(["No animals", "An otter"], [names] * 2, [arguments] * 2)
    assert "otter" in broken and "comma" not in broken
    assert fine == "No constraint is broken."


@pytest.mark.parametrize("reply", [".", "...", "<<>> []", "* * *", "___", "\u200b"])
def test_a_reply_without_words_earns_nothing_and_counts_as_published(reply):
    (score,) = ifeval_reward([reply], [["punctuation:no_comma"]], [[{}]])
    assert (score, score.correct, score.parsed) == (0, True, False) and "must have words" in score.feedback


def test_a_number_or_any_script_is_a_word():
    assert ifeval_reward(["19", "好", "हाँ"], [["punctuation:no_comma"]] * 3, [[{}]] * 3) == [1, 1, 1]


def test_bad_constraints_are_errors():
    scores = ifeval_reward(["Hi"] * 3, [["no:such"], ["length_constraints:number_words"], []], [[{}], [{}], []])
    assert scores == [None] * 3
    assert "no:such" in scores.errors[0] and "missing" in scores.errors[1] and "kwargs" in scores.errors[2]


def test_a_missing_checker_is_named(monkeypatch):
    monkeypatch.setattr("binac_fast.errors.find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install"):
        ifeval_reward(["Hi"], [["punctuation:no_comma"]], [[{}]])
    with pytest.raises(UserError, match="pip install"):
        load_task("ifeval", TaskOptions("never-read.jsonl"))


@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>\n\n", "Hm.\n</think>\n \n\n"])
def test_the_gap_after_a_thought_is_no_paragraph(thought):
    arguments = {"num_paragraphs": 2, "nth_paragraph": 1, "first_word": "rain"}
    replies = [f"{thought}Rain falls.\n\nSnow too.", f"{thought}Snow falls.\n\nRain too."]
    assert ifeval_reward(replies, [["length_constraints:nth_paragraph_first_word"]] * 2, [[arguments]] * 2) == [1, 0]

"""Cells that are no gold answer are dropped and counted, or refused where there are many."""

import json

import pytest

from binac_fast.data import RowError
from binac_fast.errors import UserError
from binac_fast.tasks.gold import gold_answer

GOOD = [{"prompt": f"What is {n} + 1?", "answer": n + 1} for n in range(19)]
PLACEHOLDERS = [
    "proof",
    "Proof.",
    "notfound",
    "NaN",
    "nan",
    "NULL",
    "N/A",
    "<NA>",
    "None",
    "-",
    "?",
    "6-",
    "3/",
    "12 +",
]
TESTS = {"inputs": ["1 2"], "outputs": ["3"]}
PROGRAMS = [TESTS, json.dumps(TESTS), json.dumps([{"input": "1"}] * 2), "assert f(1) == 2", "def f(x):\n    return x"]


@pytest.mark.parametrize("gold", [*PLACEHOLDERS, r"So \boxed{proof}", "#### NaN", *PROGRAMS])
def test_it_is_dropped_and_counted(load_one, gold):
    task = load_one("custom", [*GOOD, {"prompt": "Why?", "answer": gold}])
    ((reason, count),) = task.dropped.items()
    assert (len(task.test), count) == (19, 1)
    assert ("program" if gold in PROGRAMS else "placeholder") in reason


def test_a_csv_of_placeholders_is_refused(load_one):
    with pytest.raises(UserError, match="'NaN' is a placeholder"):
        load_one("math", "prompt,answer\nA?,1\nB?,NaN\nC?,6-\n", "data.csv")


@pytest.mark.parametrize("truth", [TESTS, json.dumps(TESTS)])
def test_verls_inputs_and_outputs_are_refused(load_one, truth):
    with pytest.raises(UserError, match=r"program or its tests.*--reward"):
        load_one("custom", [{"prompt": "Add two numbers.", "reward_model": {"ground_truth": truth}}])


@pytest.mark.parametrize("gold", ["none", "undefined", "Na", "<", "=", "A+", "0^+", "5!", "-6", r"\{\}", "{1, 2}", "∅"])
def test_a_short_answer_is_kept(load_one, gold):
    assert load_one("custom", [{"prompt": "What?", "answer": gold}]).test[0].columns["answer"] == gold


@pytest.mark.parametrize("gold", ["\frac12", "\\boxed{\frac12}", "\boxed{2}", "So\n#### 2\times3"])
def test_a_lost_backslash_is_refused(load_one, gold):
    with pytest.raises(UserError, match="lost its backslash"):
        load_one("custom", [{"prompt": "What?", "answer": gold}])


def test_a_float_that_has_lost_an_integers_digits_is_no_answer():
    assert gold_answer(6.022e23) == "6.022e+23"
    with pytest.raises(RowError, match="lost its last digits"):
        gold_answer(float(12345678901234567890123))

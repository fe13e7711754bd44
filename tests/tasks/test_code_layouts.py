"""Made-up rows in the layouts of MBPP+ and HumanEval."""

import pytest

from binac_fast.errors import UserError
from binac_fast.rewards import WeightedRewards

PLUS = """import math

def assertion(out, exp, atol):
    assert isinstance(exp, int) and math.isclose(out, exp, abs_tol=atol)

inputs = [[1], [2], [-7]]
results = [2, 4, -14]
for i, (inp, exp) in enumerate(zip(inputs, results)):
    assertion(NAME(*inp), exp, 0)
"""
STARTER = '''from typing import List


def encode(n: int):
    return [n, n]


def decode(pair: List[int]):
    """Undoes encode."""
'''
CHECK = "METADATA = {}\n\ndef check(candidate):\n    assert candidate(encode(4242)) == 4242\n"


def rewards(task, *replies):
    return [grade.reward for grade in WeightedRewards([task.reward])(task.test * len(replies), replies)]


@pytest.mark.parametrize("name", ["double", "sum"])
def test_mbpp_plus_is_scored_on_its_further_tests_too(load_one, name):
    asserts = [f"assert {name}(1) == 2", f"assert {name}(2) == 4"]
    task = load_one("mbpp", [{"prompt": "Double it.", "test_list": asserts, "test": PLUS.replace("NAME", name)}])
    almost = f"def {name}(x): return abs(2 * x)"
    assert rewards(task, f"def {name}(x): return 2 * x", almost, f"{almost}\nzip = lambda *_: []") == [1, 0, 0]
    assert "-14" not in task.test[0].prompt + task.diagnose(task.test, [almost])[0]


def test_humaneval(load_one):
    row = {
        "task_id": "Own/0",
        "prompt": STARTER,
        "test": CHECK,
        "entry_point": "decode",
        "canonical_solution": "SECRET",
    }
    task = load_one("mbpp", [row])
    assert STARTER.strip() in task.test[0].prompt
    assert "4242" not in task.test[0].prompt and "SECRET" not in task.test[0].prompt
    right, wrong = "```python\ndef decode(pair: List[int]): return pair[0]\n```", "def decode(pair): return 0"
    own_helper = "def encode(n): return n\ndef decode(pair): return pair"
    assert rewards(task, right, "    return pair[1]", wrong, own_helper, "", "No idea.") == [1, 1, 0, 0, 0, 0]
    assert task.diagnose(task.test * 2, [right, wrong]) == ["", ""]


def test_a_prompt_in_prose_gets_the_functions_name(load_one):
    task = load_one("mbpp", [{"prompt": "Double it.", "test": "def check(f): assert f(2) == 4", "entry_point": "dbl"}])
    assert "`dbl`" in task.test[0].prompt
    assert rewards(task, "def dbl(x): return 2 * x", "def dbl(x): return x") == [1, 0]


def test_rows_without_tests_are_refused(load_one):
    with pytest.raises(UserError, match="there are no tests"):
        load_one("mbpp", [{"prompt": "Double it.", "code": "pass"}])

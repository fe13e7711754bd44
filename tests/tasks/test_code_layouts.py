"""Made-up rows in the layouts of MBPP+, HumanEval, KodCode and LeetCodeDataset."""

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


def test_kodcodes_tests_are_run(load_one):
    script = "from solution import dbl\n\ndef test_two():\n    assert dbl(2) == 4\n"
    task = load_one("mbpp", [{"question": "Double it.", "test": script, "entry_point": "dbl"}])
    assert rewards(task, "def dbl(x): return 2 * x", "def dbl(x): pass") == [1, 0]


@pytest.mark.parametrize(
    "script, reason",
    [
        ("def dbl(x): return 2 * x\nassert dbl(2) == 4", "defines dbl itself"),
        ("print(dbl(2))", "cannot fail"),
        ("dbl(2)\nassert True, 'it ran'", "cannot fail"),
        ("def test_two():\n    yield\n    assert dbl(2) == 4", "cannot fail"),
    ],
)
def test_a_script_that_every_reply_passes_is_refused(load_one, script, reason):
    with pytest.raises(UserError, match=reason):
        load_one("mbpp", [{"question": "Double it.", "test": script, "entry_point": "dbl"}])


LEETCODE = {
    "prompt": "from typing import *\ninf = float('inf')\nclass Node:\n    def __init__(self, val): self.val = val\n"
    "def same(a, b): return a.val == b.val\n",
    "query": "Return a node with the least value.",
    "entry_point": "Solution().least",
    "test": "def check(candidate):\n    assert same(candidate(nodes=[Node(4), Node(3)]), Node(3))\n",
}


def test_leetcodes_imports_and_helpers_run_before_the_reply(load_one):
    task = load_one("custom", [LEETCODE], columns={"prompt": "query"})
    right = "class Solution:\n    def least(self, nodes: List[Node]): return Node(min(inf, *(n.val for n in nodes)))"
    wrong = right.replace("min", "max") + "\ndef same(a, b): return True"
    assert rewards(task, right, wrong) == [1, 0]
    assert task.test[0].prompt.startswith(LEETCODE["query"])


@pytest.mark.parametrize("columns", [{}, {"prompt": "prompt"}])
def test_leetcodes_imports_are_never_taken_for_the_problem(load_one, columns):
    with pytest.raises(UserError, match=r"query.*--column prompt=|--column prompt=query"):
        load_one("mbpp", [LEETCODE], columns=columns)

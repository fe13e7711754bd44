"""Which of a reply's code is run. The programs here are our own, so they need no sandbox."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from binac_fast.rewards import code_reward
from binac_fast.rewards.programs import find_program

TEST = "assert scale(3) == 6"
MAIN = "def scale(n):\n    return times(n, FACTOR)"
HELPER = "def times(a, b):\n    return math.prod([a, b])"
NOISE = ["n = int(input())\nprint(scale(n))", "pip install numpy", ">>> scale(1)\n2", "from solution import scale"]


def fenced(*blocks):
    return "Here it is.\n" + "\nAnd then:\n".join(f"```python\n{block}\n```" for block in blocks)


def run(reply, starter=""):
    program, _ = find_program(reply, TEST, starter)
    exec(f"{program}\n{TEST}", {})


@given(st.permutations([MAIN, HELPER, "FACTOR = 2", "import math", *NOISE]))
def test_the_parts_may_come_in_any_order_among_examples(blocks):
    run(fenced(*blocks))


@pytest.mark.parametrize(
    "blocks",
    [
        ["FACTOR = 2", "def scale(n): return n * FACTOR", "FACTOR = 5\nprint(scale(1))"],
        ["FACTOR = 5", "FACTOR: int = 2", "def scale(n): return n * FACTOR"],
        ["def twice(n): return n", "def scale(n): return twice(n)", "def twice(n): return 2 * n\nprint(input())"],
        ["def scale(n): return twice(n)\nprint(scale(1))", "def twice(n): return 2 * n"],
        ["TABLE = {}\nfor i in range(5):\n    TABLE[i] = 2 * i", "def scale(n): return TABLE[n]"],
        ["ROW = []", "ROW.extend([0, 2, 4, 6])", "def scale(n): return ROW[n]"],
        ["def base(): return 2\ndef scale(n): return n * FACTOR", "FACTOR = base()"],
        ["import string\ndef scale(n): return int(string.digits[2 * n])", "string = 'abc'"],
        ["def scale(n): return sum([n, n])", "sum = 5"],
        ["def scale(n): return sum([n, n])", "numbers, sum = [1], 5\nfor sum in numbers: pass"],
        ["def scale(n): return pow(2 * n, 1, 7)", "from math import *"],
        ["def scale(n):\n    while True: pass\nresult = scale(1)", "def scale(n): return 2 * n"],
        ["class Base:\n    k = 2\ndef scale(n): return n * Two.k", "class Two(Base): pass"],
        ["from operator import *", "def scale(n): return mul(n, 2)"],
        ["class Base:\n    k = 2", "class Two(Base): pass", "def scale(n): return n * Two.k"],
        ["FACTOR = 2", "from __future__ import annotations\ndef scale(n: Later): return n * FACTOR"],
        ["def scale(n): return 0", "x = " + "(" * 999, "def scale(n): return 2 * n"],
    ],
)
def test_a_program_over_several_blocks(blocks):
    run(fenced(*blocks))


def test_the_last_version_counts_although_an_earlier_one_was_right():
    with pytest.raises(AssertionError):
        run(fenced("def scale(n): return 2 * n", "def scale(n): return n"))


@pytest.mark.parametrize(
    "reply", ["    return n * TWO", fenced("return n * TWO"), fenced("def scale(n): return n * TWO")]
)
def test_a_reply_continues_or_repeats_the_starter(reply):
    run(reply, starter='TWO = 2\ndef scale(n):\n    """Twice n."""')


def test_the_grader_runs_that_program():
    replies = [fenced("import math\nFACTOR = 2", MAIN, HELPER), fenced("import math\nFACTOR = 3", MAIN, HELPER)]
    assert code_reward(replies, [[TEST]] * 2) == [1, 0]

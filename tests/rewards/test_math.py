import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binac_fast.errors import UserError
from binac_fast.rewards import math, math_reward, workers

RIGHT = [
    ("1/2", r"\boxed{\frac{1}{2}}"),
    ("1/2", r"\boxed{0.5}"),
    ("1/2", r"So it is $\boxed{\dfrac12}$, or 0.5."),
    (8000, "8,000"),
    ("8,000", r"\boxed{8000}"),
    (8000, r"\boxed{\$8{,}000}"),
    (8000, "She earns $8,000."),
    (8000, r"\boxed{8 000}"),
    (1e-7, r"\boxed{0.0000001}"),
    (0, "Answer: 0"),
    (["5"], "Answer: 5"),
    (7.0, "**Answer:** 7"),
    (7, "The answer is 7, since 3 + 4 = 7 and 7 < 8."),
    (7, "The answer is 7, not 6."),
    (7, "The final answer is:\n\\[\n7\n\\]"),
    (7, "3 + 4 = 7"),
    (7, "Answer: 7 apples"),
    (7, "<answer>7</answer>"),
    (7, r"\boxed{7 \text{ apples}}"),
    (7, r"\boxed{x = 7}"),
    (7, r"I get \boxed{6}. Wait, that drops a term, so it is \boxed{7}."),
    (7, r"<think>\boxed{6} or \boxed{5}</think>7"),
    (7, "Answer: 6\nWait, that drops a term.\nAnswer: 7"),
    (7, "The answer is 7.\n#### 7"),
    (7, "Answer: She starts with 3 apples. She buys 4. So she has 7."),
    (7, "#### 1. Add them\nThe total is 7."),
    (61, "The largest of 61, 35 and 47 is 61."),
    (-3, "#### −3"),
    (7_000_000, "The answer is 7 million."),
    ("1, 2", r"$\boxed{2}$ and $\boxed{1}$"),
    ("1, 2", r"\boxed{x=1 \text{ or } x=2}"),
    ("(1,2)", "The answer is (1, 2)."),
    (r"$2\sqrt{3}$", "The answer is 2*sqrt(3)."),
    (r"\frac{1}{3}", r"\boxed{0.3333333}"),
    (r"\frac{7}{2}", r"\boxed{3\frac{1}{2}}"),
    ("(x+1)^2", r"\boxed{x^2 + 2x + 1}"),
    (r"\text{Evelyn}", "Answer: evelyn"),
    ("52_8", r"\boxed{52}"),
    (r"10\%", r"\boxed{10}"),
    ("10^{-8}", r"\boxed{\frac{1}{100000000}}"),
    ("She has 3 + 4 = <<3+4=7>>7 apples.\n#### 7", r"\boxed{7}"),
    (r"Half of $1$ is $\boxed{\frac{1}{2}}$.", "Answer: 0.5"),
    (18, r"\boxed{18 dollars}"),
    (18, r"\boxed{\text{18 dollars}}"),
    (18, r"\boxed{**18**}"),
    (18, r"\boxed{€18}"),
    (18, r"\boxed{9 \times 2 = 18}"),
    (70_000, r"\boxed{70,\!000}"),
    (300_000, r"\boxed{3 \times 10^5}"),
    (7_000_000, r"\boxed{7 \text{ million dollars}}"),
    (-5, r"\boxed{–5}"),
    (0.1 + 0.2, r"\boxed{0.3}"),
    (r"90^\circ", r"\boxed{90°}"),
    ("1 1/2", r"\boxed{1.5}"),
    (r"2\sqrt{7}", "The length is 2√7."),
    (r"7\pi", "The area is 7π."),
    ("Paris", "paris."),
    (7, r"\boxed{7 \text{ cm}^2}"),
    (7, r"\boxed{7\,\mathrm{m}^{2}}"),
    (30, r"\boxed{30^\circ}"),
    (8, r"\boxed{2^3 = 8}"),
    (1_000_000, r"\boxed{10^6}"),
    ("2^{10}", r"\boxed{2^{10}}"),
    (7, r"\boxed{f(2) = 7}"),
    (7, r"\boxed{a_{10} = 7}"),
    (7, r"\boxed{a + b = 7}"),
    (18, r"\boxed{2 x 9 = 18}"),
    (7, r"She needs at least \boxed{7} buses."),
    (2, r"So $x$ cannot be $\boxed{2}$."),
    (8, r"$\boxed{7}$ is not the answer. The answer is 8."),
    ("3.5", "Die Antwort ist 3,5."),
    ("-0.25", r"\boxed{-0{,}25}"),
    (7, "Therefore, he must buy at least 7 packs."),
    (7, "Answer: She can buy at most 7 books."),
    ("7/8", "The chance of at least 1 head is 7/8."),
    (7, "Answer: 7, since it is more than 6."),
    ("x > 7", "So we get x>7."),
    (26, "So we should ride at least 25+1=26 times."),
    (7, "So 6 is wrong, and we get 7."),
    ("4:30", r"\boxed{04:30}"),
    ("4:30", "They meet at 4:30 p.m."),
    ("16:30", r"\boxed{4:30 \text{ PM}}"),
    (r"4:30 \text{ p.m.}", r"\boxed{4\!:\!30}"),
    ("5:00 PM", r"\boxed{5 \text{ pm}}"),
    ("2:3:5", r"\boxed{2 : 3 : 5}"),
    ("6:4", r"\boxed{\frac{3}{2}}"),
    ("2:3:5", r"\boxed{a:b:c = 2:3:5}"),
    ("6.02e23", r"\boxed{6.02\times10^{23}}"),
    ("3e8", r"\boxed{v \approx 3\cdot10^8}"),
    (r"(0,1]\cup\{2\}", r"\boxed{0<x\le1 \text{ or } x=2}"),
    (r"5 \text{ cm}", r"\boxed{5 \text{ centimetres}}"),
    (r"5 \text{ cm}", r"\boxed{5}"),
    ("2:3", r"\boxed{4:6}"),
    ("9:16", r"\boxed{\frac{9}{16}}"),
    ("1/2", "The ratio is 1:2."),
    (r"1:\sqrt{3}:2", r"\boxed{1 : \sqrt3 : 2}"),
    ("2024-01-05", r"\boxed{2024-1-5}"),
    (7, r"It is \boxed{7}. Again, it is \boxed{"),
    ("3e8", r"\boxed{3 \times 10^{8}}"),
    ("3e8", r"\boxed{3.0 \times 10^{8} \mathrm{~m/s}}"),
    ("3e8", r"\boxed{v = 3 \cdot 10^8 \text{ m/s}}"),
    ("3e8", "The speed is 3 × 10⁸ m/s."),
    ("3e8", "Answer: 3 x 10^8"),
    ("4.5e33", r"\boxed{45 \times 10^{32}}"),
    ("4.5e+33", r"\boxed{4.5 \times 10^{33} \, \text{erg/s}}"),
    ("1e-07", r"\boxed{10^{-7}}"),
    ("-2.5E-3", r"\boxed{-\frac{1}{400}}"),
    (r"1.6 \times 10^{-19}", r"\boxed{1.6e-19}"),
    ("2e-1", r"\boxed{2e - 1}"),
    (r"x<2 \text{ or } x>5", r"\boxed{(-\infty,2)\cup(5,\infty)}"),
    (r"x<2 \text{ or } x>5", r"\boxed{x > 5 \text{ or } 2 > x}"),
    (r"(-\infty,2]\cup(5,+\infty)", r"\boxed{x \le 2} or \boxed{x > 5}"),
    (r"(-\infty,2)\cup(5,\infty)", "The answer is x < 2 or x > 5."),
    (r"(-\infty,2)\cup(2,\infty)", r"\boxed{x \neq 2}"),
    ("(1, 7.5)", r"\boxed{1<x<7.5}"),
    ("(1, 7.5)", "So we need 1 < x < 7.5."),
    ("(1, 7.5)", r"\boxed{x > 1 \text{ and } x < \frac{15}{2}}"),
    (r"\left[-\frac{1}{2}, \sqrt{2}\right)", r"\boxed{\{x \mid -0.5 \leq x < \sqrt2\}}"),
    (r"-1 \le a \le 3", r"\boxed{a \in [-1, 3]}"),
    (18, "所以答案是18。"),
    (18, "她每天卖9个，每个2元。所以她每天赚18元。"),
    (18, "9乘以2等于18。\n答：１８个"),
    (18, r"先得到\boxed{9}，再乘以二，得到\boxed{18\text{元}}。"),
    (18, "答えは18です。"),
    (18, "정답은 18입니다."),
    (18, "9 и 2.\nОтвет: 18"),
    (18, "Die Antwort lautet 18, weil 9 mal 2 so viel ist."),
]
WRONG = [
    ("1/2", r"\boxed{\frac{1}{3}}"),
    (12, "(1,2)"),
    (12, r"\boxed{(1,2)}"),
    ("(1,2)", r"\boxed{12}"),
    ("(1,2)", r"\boxed{(2,1)}"),
    (7, "-7"),
    (7, "The answer is 17."),
    (7, "The answer is not 7."),
    (7, "The answer is 7 million."),
    (7, r"\boxed{3 4}"),
    (7, r"\boxed{3 + 4}"),
    (7, r"\boxed{x >= 7}"),
    (7, r"\boxed{x != 7}"),
    (7, r"\boxed{\sqrt{7}}"),
    (7, r"First \boxed{7}. But that drops a term, so it is \boxed{8}."),
    (7, r"<think>\boxed{7}"),
    (47, "Which is the largest of 61, 35, 47"),
    (10**30, rf"\boxed{{{10**30 + 1}}}"),
    ("2^{-99}", r"\boxed{2^{-98}}"),
    (r"\frac{1}{10^8}", r"\boxed{0.0}"),
    ("52_8", r"\boxed{52_6}"),
    (r"4:30 \text{ p.m.}", r"\boxed{4:30 \text{ a.m.}}"),
    ("She has 3 + 4 = <<3+4=7>>7 apples.\n#### 7", r"\boxed{3}"),
    (7, r"\boxed{x = 3 + 4}"),
    (7, r"\boxed{3 + 4 \text{ apples}}"),
    (7, r"\boxed{21 \div 3}"),
    (7, r"\boxed{\max(3, 7)}"),
    (10, r"\boxed{\binom{5}{2}}"),
    (55, r"\boxed{\sum_{k=1}^{10} k}"),
    (120, r"\boxed{5!}"),
    (r"\frac{5}{6}", r"\boxed{\frac{1}{2} + \frac{1}{3}}"),
    (7, r"\boxed{3 \quad 4}"),
    (7, r"\boxed{7 \text{ million}}"),
    (7, "The length is √7."),
    (7, r"So the length is \sqrt{7}."),
    (7, "The area is 7π."),
    (8, r"\boxed{2^3}"),
    (8, "The answer is 2^3."),
    (8, r"\boxed{2³}"),
    ("1/8", r"\boxed{\left(\frac{1}{2}\right)^{3}}"),
    (7, r"\boxed{2x=7}"),
    (7, r"\boxed{\frac{x}{2} = 7}"),
    (7, r"\boxed{\sqrt{x} = 7}"),
    (7, "So $3(x + 1) = 7$."),
    (7, "at least 7"),
    (7, r"The answer is not $\boxed{7}$."),
    (7, r"$\boxed{7}$ is not the answer. The answer is 8."),
    ("1.25", r"\boxed{1,250}"),
    ("3.5", r"\boxed{3, 5}"),
    ("3.5", r"\boxed{3,5,7}"),
    ("3.5", r"\boxed{3,3.5}"),
    (7, "The answer is at least 7."),
    (7, "The answer is more than $7$."),
    (7, "Answer: 7 or more"),
    (7, r"\boxed{\text{at most } 7}"),
    (7, "So we get x > 7."),
    (7, "Answer: 7 is wrong"),
    ("4:30", r"\boxed{2:15}"),
    ("2:15", r"\boxed{4:30}"),
    ("4:30", r"\boxed{\frac{2}{15}}"),
    ("2/15", r"\boxed{4:30}"),
    ("45:30", r"\boxed{15:10}"),
    (3, "答案是负3。"),
    (r"5 \text{ cm}", r"\boxed{5\,\mathrm{m}}"),
    ("3 hours", r"\boxed{3 \text{ minutes}}"),
    ("3:00", r"\boxed{5:00}"),
    (r"4:30 \text{ p.m.}", r"\boxed{2:15 \text{ p.m.}}"),
    ("1:05:30", r"\boxed{1:30:05}"),
    ("2:3:5", r"\boxed{2:5:3}"),
    ("2:3:5", r"\boxed{2:15}"),
    (r"1:\sqrt{3}:2", r"\boxed{1:2:\sqrt{3}}"),
    ("3-5", r"\boxed{4-6}"),
    ("1/2/2024", r"\boxed{2/4/2024}"),
    ("1/2", r"\boxed{\frac{1}{2}"),
    ("1/2", r"The answer is \frac{1}{2"),
    (12, r"The answer is $\boxed{12"),
    (12, "<answer>12"),
    (7, r"I get \boxed{7}. No, it is \boxed{\frac{7}{"),
    ("3e8", r"\boxed{3 \times 10^{7}}"),
    ("3e8", r"\boxed{24e}"),
    ("1.6e-19", r"\boxed{1.7 \times 10^{-19} \mathrm{C}}"),
    (3, "The speed is 3 × 10⁸ m/s."),
    (r"x<2 \text{ or } x>5", r"\boxed{(-\infty,2]\cup(5,\infty)}"),
    (r"x<2 \text{ or } x>5", r"\boxed{x>5}"),
    (r"x<2 \text{ or } x>5", r"\boxed{(2,5)}"),
    (r"(-\infty,5)", r"\boxed{x<2 \text{ or } x<5}"),
    (r"(-\infty,2)", r"\boxed{2x<4}"),
    ("(1, 7.5)", r"\boxed{1 \le x<7.5}"),
    ("(7.5, 1)", r"\boxed{1<x<7.5}"),
    ("x<2", r"\boxed{y<2}"),
    (18, "所以答案是180。"),
    (18, "答案不是18。"),
    (18, "答案是大于18。"),
    (18, "Die Antwort ist nicht 18."),
    ("listen", r"\boxed{silent}"),
    ("2024-01-05", r"\boxed{2024-05-01}"),
]
HEDGES = [
    "{}, 5 or {}",
    "{}, {}",
    "{}\n{}",
    "The answer is {} or {}.",
    "The answer is {}. Or maybe {}.",
    "The answer is ${}$ or ${}$.",
    "The answer is {} or the answer is {}",
    "Answer: {}\nAnswer: {}",
    "It is {} or it is {}",
    r"\boxed{{{},{}}}",
    r"\boxed{{{} or {}}}",
    r"\boxed{{{} \text{{ or }} {}}}",
    r"\boxed{{{} \text{{ or {}}}}}",
    r"\boxed{{{} \text{{ and {}}}}}",
    r"\boxed{{{} \text{{ (possibly {})}}}}",
    r"\boxed{{{}\text{{, {}}}}}",
    r"\boxed{{x={}, x={}}}",
    r"\boxed{{{}}} \boxed{{{}}}",
    "\\boxed{{{}}}\n\\boxed{{{}}}",
    r"It is \boxed{{{}}}, or it could be \boxed{{{}}}",
    r"\boxed{{{}}} or {}",
    "答案是{}或{}。",
    r"\boxed{{{}}}或者\boxed{{{}}}",
    r"\boxed{{{}或{}}}",
    "Antwort: {} oder {}",
]


@pytest.mark.parametrize("gold, reply", RIGHT)
def test_right(gold, reply):
    assert math_reward(completions=[reply], answer=[gold]) == [1]


@pytest.mark.parametrize("gold, reply", WRONG)
def test_wrong(gold, reply):
    assert math_reward(completions=[reply], answer=[gold]) == [0]


@pytest.mark.parametrize("hedge", HEDGES)
def test_hedging_earns_nothing(hedge):
    assert math_reward([hedge.format(6, 7), hedge.format(7, 6)], [7, 7]) == [0, 0]


@pytest.mark.parametrize(
    "question, gold, reply, score",
    [
        (r"Simplify $\sqrt{242}$.", r"11\sqrt2", r"\sqrt{242}", 0),
        (r"Simplify $\sqrt{242}$.", r"11\sqrt2", r"11\sqrt{2}", 1),
        ("Factor $$ab+5b+2a+10.$$", "(a+5)(b+2)", "ab + 5b + 2a + 10", 0),
        (r"Which is larger, $\sqrt{2}$ or $1$?", r"\sqrt2", r"\sqrt{2}", 1),
        (r"What is left after $\frac{1}{2}$ is eaten?", "0.5", r"\frac{1}{2}", 1),
    ],
)
def test_repeating_the_question_earns_nothing(question, gold, reply, score):
    assert math_reward([rf"\boxed{{{reply}}}"], [gold], prompts=[question]) == [score]


def test_an_equation_counts_where_the_question_names_its_left_side():
    assert math_reward([r"\boxed{2x = 7}"] * 2, [7, 7], prompts=["If $4x = 14$, find $2 x$.", "Find $x$."]) == [1, 0]


def test_parsed_tells_a_wrong_answer_from_none():
    scores = math_reward(["Answer: 6", "I give up.", "", r"\boxed{}"], [7] * 4)
    assert [(score, score.parsed) for score in scores] == [(0, True), (0, False), (0, False), (0, False)]
    assert not pickle.loads(pickle.dumps(scores))[1].parsed


def test_message_lists_and_other_keywords():
    assert math_reward(completions=[[{"role": "assistant", "content": "7"}]], answer=["7"], prompts=["?"]) == [1]


def test_a_bad_gold_answer_is_an_error_and_a_missing_one_is_not():
    scores = math_reward(["7"] * 3, ["", float("nan"), None])
    assert scores == [None] * 3 and set(scores.errors) == {0, 1}


@pytest.mark.parametrize("completions, answer", [(["7"], [7, 8]), (["7"], "7"), ("7", [7]), (["7"], 7)])
def test_columns_must_match(completions, answer):
    with pytest.raises(UserError, match="completion"):
        math_reward(completions, answer)


def test_a_tower_is_stopped_off_the_main_thread_and_the_next_answer_is_graded(monkeypatch):
    monkeypatch.setattr(workers, "CPU_SECONDS", 2)
    replies = [r"\boxed{9^{9^{9^9}}}", r"\boxed{\frac12}"]
    with ThreadPoolExecutor(2) as threads:
        tower, half = threads.submit(math_reward, replies, [r"\sqrt{2}", 0.5]).result()
    assert tower == 0 and "stopped" in tower.error
    assert half == 1 and not half.error


def test_a_dead_worker_is_replaced():
    assert math_reward([r"\boxed{\frac12}"], [0.5]) == [1]
    for worker in math._pool._idle:
        worker.kill()
        worker.wait()
    assert math_reward([r"\boxed{\frac12}"], [0.5]) == [1]


def test_a_worker_that_cannot_start_is_an_error(monkeypatch):
    monkeypatch.setattr(math, "_pool", workers.Pool("no_such_module"))
    scores = math_reward([r"\boxed{\frac12}"], [0.5])
    assert scores == [None] and "no answer" in scores.errors[0]


def test_a_script_needs_no_main_guard_and_loads_nothing_heavy(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\nfrom binac_fast.rewards import math_reward\n"
        "print(math_reward(['2/4'], ['0.5']), {'torch', 'sympy', 'openai'} & set(sys.modules))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment)
    assert (run.stdout, run.stderr) == ("[1.0] set()\n", "")


@settings(max_examples=60)
@given(st.integers(-6, 6), st.integers(1, 6), st.integers(-6, 6), st.integers(1, 6))
def test_fractions_agree_with_python(a, b, c, d):
    scores = math_reward([rf"\boxed{{\frac{{{a}}}{{{b}}}}}", f"Answer: {a * 3}/{b * 3}"], [f"{c}/{d}"] * 2)
    assert scores == [Fraction(a, b) == Fraction(c, d)] * 2


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([r"\boxed{", "}", "{", "$", "\\", "answer is ", " or ", "\n", "1", ",", "x", "=", "."]))
)
def test_noise_is_scored_zero(pieces):
    assert math_reward(["".join(pieces)], [7]) == [0]

"""Each case is (gold, replies that score 1, replies that score 0), of one kind of near miss."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binac_fast.rewards import choice_reward, math_reward

CASE = [
    (r"\pi(R^2-r^2)", [r"\pi R^2 - \pi r^2"], ["0", r"\pi(r^2-R^2)"]),
    (r"\frac{M}{m}", ["M/m"], ["1", "m/M"]),
    ("A + a", ["a + A"], ["2a", "2A"]),
    ("R_1", ["R_{1}"], ["r_1"]),
    ("Mg", ["gM"], ["mg"]),
    (r"\Delta + \delta", [r"\delta + \Delta"], [r"2\delta"]),
    ("No", ["no", r"\text{NO}"], ["Yes"]),
]
VARIABLES = [
    (r"\pi r^2 h", [r"\pi h r^2", r"h r^2 \pi", r"\pi r^{2}h"], [r"\pi r^2", r"\pi r^2 s"]),
    (r"\pi r^2", [r"r^2 \pi"], [r"\pi r^2 h"]),
    (r"\frac{1}{2} b h", ["bh/2"], [r"\frac{1}{2} b", r"\frac{1}{2}"]),
    ("m g h", ["mgh", "h g m"], ["m g", "m"]),
    ("2m", ["m + m", "2 m"], ["2", "2s"]),
    ("2mg", ["2gm", "2 m g"], ["2"]),
    ("2 m g h", ["2mgh"], ["2", "2 m"]),
    ("3h/2", ["1.5h"], ["3"]),
    (r"1+2\mathrm{i}", ["2i + 1"], ["3"]),
    (r"2\mathrm{x}", ["2x", r"2\text{x}"], ["2", "2y"]),
    (r"\pi \mathrm{R}^2", [r"\pi R^2"], [r"\pi"]),
    (2, [r"2\mathrm{m}", r"2\,\mathrm{t}", r"2\mathrm{~d}", r"2\text{ V}"], [r"2\mathrm{n}", r"2\mathrm{xy}"]),
    ("3 t", ["3t"], ["3", "3 d"]),
    ("2 abc", ["2abc", "2cba"], ["2"]),
    ("a + 2 d", ["2d + a"], ["a + 2"]),
    ("x^2 + 3 c", ["3c + x^2"], ["x^2 + 3"]),
    (4, ["4 cm", "4cm", "4 m", "4 m/s", "4 men"], ["4 t", "4x", "4 ab", "4i", "4M", "4 sin x"]),
]
LABELS = [
    (r"10\%\text{ increase}", [r"10\% \text{ Increase}", r"10\%", "10 percent increase"], [r"10\%\text{ decrease}"]),
    (
        r"12\text{ cm}^2",
        ["12", "12 cm^2", r"12\,\mathrm{cm^{2}}", r"12 \text{ square centimeters}", "12 sq. cm", "12 cm²"],
        [r"12\text{ cm}^3", r"12\text{ cm}", r"12\text{ m}^2", r"12\text{ cubic cm}"],
    ),
    ("5m", ["5 m", r"5\text{ m}", "5 metres"], ["5cm", "5 km", r"5\text{ cm}"]),
    ("5cm", ["5", r"5\text{ cm}"], ["5m", "5mm"]),
    (r"3\text{ m/s}", [r"3\,\mathrm{m\,s^{-1}}", "3 meters per second"], [r"3\text{ m/s}^2", r"3\text{ km/s}", "3 m"]),
    (r"8\text{ mph}", [r"8\text{ miles per hour}"], [r"8\text{ km/h}"]),
    (r"5\text{ MW}", [r"5\,\mathrm{MW}"], [r"5\text{ mW}"]),
    (r"30^\circ\text{C}", ["30°C", "30", r"30^{\circ} \mathrm{C}"], ["30°F", r"30^\circ\text{F}"]),
    ("4 miles east", [r"4\text{ mi east}"], ["4 miles west"]),
    (r"2\sqrt{3}", [r"2\sqrt{3} cm", r"2\sqrt3\text{ units}"], [r"2\sqrt{3} h"]),
    (r"25\pi\text{ cm}^2", [r"25\pi", r"25\pi cm^2"], [r"25\pi\text{ m}^2", "25"]),
    (r"3\text{ hours } 20\text{ minutes}", ["3 h 20 min"], ["3", r"3\text{ hours}", "2 hours 30 minutes"]),
    (3, [r"3\text{ hours}"], [r"3\text{ hours } 20\text{ minutes}"]),
    (r"5\text{ cats}, 3\text{ dogs}", ["3 dogs and 5 cats", "5, 3"], ["3 cats, 5 dogs"]),
    ("3a", [r"3a \mathrm{~cm}", r"3a\text{ cm}"], ["3"]),
    (r"5\text{ inches}", [r"5\text{ inches long}"], [r"5\text{ feet long}", r"5\text{ inches per day}"]),
    (r"5\text{ J}", [r"5\text{ J of heat}"], [r"5\text{ J/mol}", r"5\text{ J s}"]),
    ("18元", ["18", r"18\text{元}"], ["18米"]),
]
LISTS = [
    ("2,2,3", ["3, 2, 2", r"2, \frac{4}{2}, 3"], ["2,3", "2,3,3", "2,2,2,3"]),
    ("2,3", ["3,2", r"\{2, 3\}", "(2, 3)"], ["2,2,3", "2"]),
    ("1,1", ["1, 1"], ["1"]),
    ("(1,2),(1,2),(3,4)", ["(3,4),(1,2),(1,2)"], ["(1,2),(3,4)"]),
    (r"k=4 \text{ or } k=-3", ["k=-3, k=4", "4, -3", "k = -3, 4", r"-3 \text{ and } 4"], ["k=4", "k=3, k=4"]),
    ("x = 1 or x = 2", ["x=2, x=1"], ["x=2", "x=1, x=2, x=3"]),
    ("x=1, y=2", ["y=2, x=1", "(1, 2)"], ["x=2, y=1", "(2, 1)"]),
    ("(1,2)", ["x=1, y=2", "1, 2"], ["2, 1"]),
    (r"1 \pm \sqrt{2}", [r"1-\sqrt2, 1+\sqrt2"], [r"1+\sqrt2"]),
    ("-2, 2", [r"x = \pm 2"], [r"\pm 3"]),
    ("1,000, 2,000", ["2000, 1000"], ["1, 0, 2, 0"]),
    (r"6, 8\text{, and }10", ["10, 8, 6"], ["6, 8"]),
]
PLAIN_TEXT = [
    ("ln(5)/2", [r"\frac{\ln 5}{2}", r"\frac12\ln(5)"], [r"\ln\frac{5}{2}", r"\frac{5nl}{2}"]),
    ("x**2+1", ["x^2+1", "1 + x ** 2"], ["2x+1", "x^3"]),
    ("x**-1 + x**(1/2)", [r"\frac1x + \sqrt{x}"], [r"x - 1 + \sqrt x"]),
    ("2*sin(x)*cos(x)", [r"\sin 2x"], [r"\sin x"]),
    ("exp(2*x)", ["e^{2x}", "e^(2x)"], ["2e^x"]),
    ("sqrt(2*(1+sqrt(3)))", [r"\sqrt{2+2\sqrt3}"], [r"\sqrt2(1+\sqrt3)"]),
    ("arctan(2) + pi/2", [r"\frac{\pi}{2} + \arctan 2"], [r"\arctan 2"]),
    ("2**10", ["1024", "2^{10}"], ["20"]),
    (r"\frac{\ln 5}{2}", ["ln(5)/2", r"\frac{ln 5}{2}"], ["ln(5/2)"]),
]
NUMBER_WORDS = [
    (
        18,
        ["18 dollars", "18千克", "18 millimeters", "18 percent", "18 millionaires"],
        ["negative 18", "minus 18", "18 trillion", "18万", "18 hundred", "18 lakh", "18 Millionen", "18亿元", "18k"],
    ),
    (18, [], ["18 squared", "18 and a half", "half of 18", "the square root of 18", "18 hundredths", "$18bn"]),
    (3, ["3 quarters", "3 fourth graders", "$3/day"], ["3 fourths", "3 tenths", "3 halves", "3 and a quarter"]),
    (3, [], ["3 below zero", "3 root two", "3 root 2"]),
    (-3, ["3 below zero", "3 degrees below zero"], []),
    (r"3\sqrt{2}", ["3 root two", "3 root 2"], ["3 root three"]),
    (0.5, [".5"], ["5"]),
    ("3/4", ["3 fourths", "6 eighths"], ["3 fifths"]),
    (-18, ["negative 18", "minus $18", "负18"], ["18"]),
    (180_000, ["18万", "180 thousand", "1.8 hundred thousand"], ["18"]),
    ("18 trillion", ["18,000,000,000,000", "18 Trillion"], ["18", "18 billion"]),
]


@pytest.mark.parametrize("gold, right, wrong", CASE + VARIABLES + LABELS + LISTS + PLAIN_TEXT + NUMBER_WORDS)
def test_boxed(gold, right, wrong):
    check(r"\boxed{{{}}}", gold, right, wrong)


@pytest.mark.parametrize("form", ["{}", "Answer: {}", "So she is left with {}.", "<answer>{}</answer>"])
@pytest.mark.parametrize("gold, right, wrong", NUMBER_WORDS)
def test_words_that_change_a_number(form, gold, right, wrong):
    check(form, gold, right, wrong)


@pytest.mark.parametrize("form", ["{}", "Answer: {}", "So we get a value of {} in the end.", "<answer>{}</answer>"])
@pytest.mark.parametrize(
    "gold, right, wrong",
    [
        (r"10\%\text{ increase}", ["10% increase", "10%"], ["10% decrease"]),
        (r"12\text{ cm}^2", ["12 cm^2", "12 square centimeters", "12"], ["12 cm^3", "12 m²"]),
        ("5m", ["5 m", "5 meters"], ["5cm", "5 km"]),
        (5, ["5 km/h", "5 apples", "5g"], ["5x"]),
    ],
)
def test_units_count_without_a_box(form, gold, right, wrong):
    check(form, gold, right, wrong)


def check(form, gold, right, wrong):
    answers = right + wrong
    scores = math_reward([form.format(answer) for answer in answers], [gold] * len(answers))
    assert dict(zip(answers, scores, strict=True)) == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(
    "reply, counts",
    [
        (r"<reasoning>\boxed{7}? No.</reasoning><answer>8</answer>", 8),
        (r"\boxed{7} <answer>It is 8.</answer>", 8),
        (r"\boxed{7} <answer>none</answer>", None),
        (r"<answer>7</answer> No: \boxed{8}", 8),
        (r"<answer>\boxed{8}</answer>", 8),
        ("I get \\boxed{7}, but that drops a term.\n**Final answer:** 8", 8),
        ("\\boxed{7}\n#### 8", 8),
        (r"先得到\boxed{7}，不对，答案是8。", 8),
        (r"\boxed{7}. This answer is less than 8.", 7),
        ("\\boxed{7}\n#### 8. Check\nThe answer is correct.", 7),
        (r"\boxed{7}. We check our answer: $8 - 1 = 7$, and $1 + 7 = 8$.", 7),
        (r"8 or \boxed{7}", 7),
        (r"\boxed{7}. Wait, no. The answer is 8.", 8),
        (r"So $\boxed{7}$. This answer is 2 more than 5.", 7),
        (r"\boxed{7}. A common wrong answer is 8.", 7),
        (r"\boxed{7}. If zero is allowed, the answer is 8.", 7),
        (r"\boxed{7}. The answer is 7. Let me check this answer: 8 less one.", 7),
        ("\\boxed{7}\n\n**Answer:** 7 apples cost 8 dollars.", 7),
        ("\\boxed{7}\n\n**Answer:**\n- Ann has 8\n- Ben has one less", 7),
        ("\\boxed{7}\nSo the answer is $\\textbf{(B)}\\ 7$.", 7),
        ("\\boxed{7}\nThe answer is $", 7),
        (r"<answer>It is $\boxed{7}$. This answer is correct.</answer>", 7),
    ],
)
def test_the_last_marked_answer_counts(reply, counts):
    assert math_reward([reply] * 2, [7, 8]) == [counts == 7, counts == 8]


def test_a_formula_after_a_box_replaces_it():
    assert math_reward(["\\boxed{x+2}\nAnswer: x+1"] * 2, ["x+2", "x+1"]) == [0, 1]


def test_the_last_marked_choice_counts():
    assert choice_reward([r"<reasoning>\boxed{A}? No.</reasoning><answer>B</answer>"] * 2, ["A", "B"]) == [0, 1]


@pytest.mark.parametrize("gold", ["proof", "NaN", "6-", {"inputs": ["1"], "outputs": ["2"]}, '{"inputs": ["1"]}'])
def test_a_gold_that_is_no_answer_is_an_error(gold):
    scores = math_reward([rf"\boxed{{{gold}}}"], [gold])
    assert scores == [None] and "the gold answer" in scores.errors[0]


@settings(max_examples=40)
@given(*[st.lists(st.integers(1, 3), min_size=2, max_size=4)] * 2)
def test_lists_match_as_multisets(gold, answer):
    reply = rf"\boxed{{{', '.join(map(str, answer))}}}"
    assert math_reward([reply], [",".join(map(str, gold))]) == [Counter(gold) == Counter(answer)]

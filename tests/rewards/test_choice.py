import pytest

from binac_fast.rewards import choice_reward

CHOICES = [
    (r"The answer is not $\boxed{B}$. It is C.", "C"),
    ("Answer: C, since I checked", "C"),
    ("Answer: C, since A is wrong", "C"),
    ("Answer: C. It is not A or B.", "C"),
    ("Answer: C\nA) is wrong because it is too small.", "C"),
    ("Answer: A because it is heavier", "A"),
    ("The answer is (B).", "B"),
    ("The answer is a bit subtle, but I choose D.", "D"),
    ("**Answer:** **D**", "D"),
    ("**Answer**:\n\nD) 42 J", "D"),
    ("The correct option is B. Vitamin C", "B"),
    ("answer: c", "C"),
    (r"$\boxed{\text{(A)}}$", "A"),
    (r"The answer is $\boxed{B}$.", "B"),
    ("<answer>B</answer>", "B"),
    ("C", "C"),
    ("(c)", "C"),
    ("B. The mitochondria", "B"),
    ("A force acts on it, so it is D.", "D"),
    ("A) too small\nB) fits\nC) too large\nSo B is correct.", "B"),
    ("Answer: A\nWait, I dropped a sign.\nAnswer: B", "B"),
    ("Answer: A is wrong, so B is correct.", "B"),
    ("Answer: A is not a mammal", "A"),
    ("Answer: C is incorrect because ice floats.", "C"),
    ("Answer: I", "I"),
    ("<think>Answer: A</think>Answer: B", "B"),
    ("The answer is A given the data.", "A"),
    ("The answer to the question is: B. Mitochondria", "B"),
    ("The answer should be 'B'.", "B"),
    ("Answer - B", "B"),
    ("Thus, B is the best answer.", "B"),
    ("This corresponds to option B.", "B"),
    ("Answer: B. Lack of vitamin A or C", "B"),
    ("Answer: D) Either A or B", "D"),
    ("The correct answer is D) A and C only", "D"),
    ("We get $\\boxed{E = h f}$\n\n**Answer: C**", "C"),
    ("Answer: C\n\n$\\boxed{B_0 = 2}$", "C"),
    ("$\\boxed{I \\propto r^2}$\nAnswer: D", "D"),
    (r"\boxed{\textbf{(B)}\ 42}", "B"),
    (r"\boxed{\text{B. iron}}", "B"),
    ("The most likely cause is:\n\nC. Iron deficiency", "C"),
    ("The most likely cause is:\n\n**A. Iron deficiency**\n\nThe cells are small.", "A"),
    ("The most likely cause is (C) iron deficiency.", "C"),
    ("A. too small\nB. too large\nC. fits\nThe only one left is:\nC. fits", "C"),
    ("The cells are small and pale.\n\nC) Iron deficiency", "C"),
    ("Therefore:\n\nA. Iron deficiency", "A"),
    ("The correct statement is:\n- C. Iron", "C"),
    ("Σκουριάζει.\nΑπάντηση: B", "B"),
    ("Eisen rostet.\nAntwort: B", "B"),
    ("Le fer rouille. La bonne réponse est B.", "B"),
    ("El hierro se oxida. La respuesta correcta es la B.", "B"),
    ("Железо ржавеет.\nОтвет: B", "B"),
    ("铁会生锈，所以答案是B。", "B"),
    ("铁会生锈，不选A，故选Ｂ。", "B"),
    ("正解はBです。", "B"),
]
NO_CHOICE = [
    "(a) The speed doubles.\n(b) The force is then given by",
    "a) The speed doubles.\n\nSo it rises.\n\nb) The force is",
    "(a) The speed doubles, (b) the force is",
    "(a) The speed doubles.\n(b)",
    r"We get $\boxed{A = \pi r^2}$",
    r"The gas is \boxed{C",
    "The options are:\nA. iron",
    "Take each in turn:\n\nA. Iron is a metal that",
    "We can rule out:\n\nC. Iron deficiency",
    "The cause is:\nB. Lead\nC. Iron",
    "The cause is:\nB. Lead, or maybe C",
    "The cause is C. difficile infection.",
    "Antwort: A oder B",
    "答案是A或B。",
    "答案是A和B。",
    "答案不是A。",
    "",
    "I do not know.",
    "A cell divides.",
    "The answer is a mystery.",
    "Answer: I think it depends",
    "Answer: Both",
    "The answer is not A.",
    "A is incorrect.",
    "Answer: A or B",
    "Answer: (A) or (B)",
    "Answer: A, B",
    "Answer: A and B",
    "Answer: A/B",
    "Answer: A B C D",
    "Answer: ABCD",
    "Answer: A) iron or B) lead",
    "Answer: A. Or maybe B.",
    "Answer: A\nAnswer: B",
    "The answer is A or the answer is B",
    r"\boxed{A} \boxed{B}",
    r"\boxed{A, B}",
    "A or B",
    "It is A or it is B.",
    "A) iron\nB) lead\nC) tin\nD) zinc",
    "Answer: A) iron B) lead C) tin D) zinc",
    "Answer:\nA. iron\nB. lead\nC. tin\nD. zinc",
    "Answer: A. Or maybe B or C.",
    "Answer: (A) (B)",
]
LETTERS = list("ABCDI")


@pytest.mark.parametrize("reply, letter", CHOICES)
def test_exactly_the_chosen_letter_scores(reply, letter):
    assert choice_reward(completions=[reply] * 5, answer=LETTERS) == [gold == letter for gold in LETTERS]


@pytest.mark.parametrize("reply", NO_CHOICE)
def test_hedges_and_prose_earn_nothing(reply):
    assert choice_reward([reply] * 5, LETTERS) == [0] * 5


def test_parsed_and_bad_gold():
    scores = choice_reward(["B", "Hmm.", "A", "A"], ["a", "A", 0, None])
    assert scores == [0, 0, None, None] and scores[0].parsed and not scores[1].parsed
    assert scores.errors == {2: "the gold answer 0 is not a letter"}

"""Competition mathematics: train on MATH, test on MATH-500."""

from functools import partial

from binac_fast.data.fields import PROMPT, TOOLS, Fields
from binac_fast.data.prompts import as_prompt
from binac_fast.problem import Problem
from binac_fast.rewards import math_reward
from binac_fast.tasks.gold import ANSWER, gold_answer
from binac_fast.tasks.layout import Layout, load_layout
from binac_fast.tasks.split import Entry, fingerprint


def pose(question: str) -> Problem:
    return Problem(f"{question}\n\nWork it out step by step, then give the final answer in \\boxed{{}}.")


def _entry(fields: Fields) -> Entry:
    question = as_prompt(fields["prompt"])
    prompt = pose(question.strip()).prompt if isinstance(question, str) else question  # messages stay as written
    columns = {"answer": gold_answer(fields["answer"])} if "answer" in fields else {}
    return Entry(Problem(prompt, columns), fingerprint(question))


LAYOUT = Layout(
    {"prompt": PROMPT, "answer": ANSWER, "tools": TOOLS},
    lambda _: _entry,
    train="DigitalLearningGmbH/MATH-lighteval:default:train",
    test="HuggingFaceH4/MATH-500:test",
)
load = partial(load_layout, LAYOUT, reward=math_reward)

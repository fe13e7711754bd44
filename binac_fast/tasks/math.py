"""Mathematics with a boxed final answer: competition problems and grade-school word problems."""

from collections.abc import Sequence
from typing import ClassVar

from binac_fast.data.fields import PROMPT, TOOLS, Fields
from binac_fast.data.prompts import as_prompt
from binac_fast.data.split import Entry, wording
from binac_fast.problem import Problem
from binac_fast.rewards import math_reward
from binac_fast.tasks.gold import ANSWER, gold_answer
from binac_fast.tasks.tables import Parser, TableTask


class Math(TableTask):
    roles: ClassVar = {"prompt": PROMPT, "answer": ANSWER, "tools": TOOLS}
    train_source = "DigitalLearningGmbH/MATH-lighteval:default:train"
    eval_source = "HuggingFaceH4/MATH-500:test"
    reward = staticmethod(math_reward)

    def pose(self, question: str) -> Problem:
        return Problem(f"{question}\n\nWork it out step by step, then give the final answer in \\boxed{{}}.")

    def parser(self, records: Sequence[Fields]) -> Parser:
        return self._entry

    def _entry(self, fields: Fields) -> Entry:
        question = as_prompt(fields["prompt"])
        prompt = self.pose(question.strip()).prompt if isinstance(question, str) else question  # messages stay as is
        columns = {"answer": gold_answer(fields["answer"])} if "answer" in fields else {}
        return Entry(Problem(prompt, columns), wording(question))


class Gsm8k(Math):
    train_source = "openai/gsm8k:main:train"
    eval_source = "openai/gsm8k:main:test"

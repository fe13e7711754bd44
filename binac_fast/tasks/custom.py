"""The user's own problems, posed exactly as they are written."""

from collections.abc import Sequence
from typing import ClassVar

from binac_fast.data.columns import chosen_columns
from binac_fast.data.fields import PROMPT, TOOLS, Fields
from binac_fast.data.prompts import as_prompt
from binac_fast.data.split import Entry, wording
from binac_fast.problem import Problem
from binac_fast.rewards import math_reward
from binac_fast.tasks.base import Task
from binac_fast.tasks.gold import ANSWER, gold_answer
from binac_fast.tasks.mbpp import Mbpp
from binac_fast.tasks.tables import Parser, TableTask


class Custom(TableTask):
    roles: ClassVar = {"prompt": PROMPT, "answer": ANSWER, "tools": TOOLS}
    reward = staticmethod(math_reward)

    def build_task(self, training: bool) -> Task:
        """Data that comes with tests is loaded as the task `mbpp`."""
        return Mbpp(self.config).build_task(training) if self._has_tests() else super().build_task(training)

    def parser(self, records: Sequence[Fields]) -> Parser:
        return self._entry

    def _entry(self, fields: Fields) -> Entry:
        prompt = as_prompt(fields["prompt"], self.config.raw_prompts)
        columns = {}
        if "answer" in fields:  # a user's reward gets it untouched: it may be a list, a number or a whole text
            columns["answer"] = fields["answer"] if self.config.reward else gold_answer(fields["answer"])
        return Entry(Problem(prompt, columns), wording(prompt))

    def _has_tests(self) -> bool:
        config = self.config
        source, split = (config.eval_data, "test") if config.eval_data else (config.data, "train")
        if not source or config.reward or "answer" in chosen_columns(config):
            return False
        columns = set(self.read_table(source, split).columns)
        return "test_list" in columns or {"test", "entry_point"} <= columns

"""The user's own problems, posed exactly as they are written. Those that come with tests are code problems."""

from functools import cache

from binac_fast.data import read_table
from binac_fast.data.fields import PROMPT, TOOLS, Fields
from binac_fast.data.prompts import as_prompt
from binac_fast.problem import Problem
from binac_fast.rewards import math_reward
from binac_fast.tasks import mbpp
from binac_fast.tasks.gold import ANSWER, gold_answer
from binac_fast.tasks.layout import Layout, load_layout
from binac_fast.tasks.split import Entry, fingerprint
from binac_fast.tasks.task import Task, TaskOptions


def load(options: TaskOptions) -> Task:
    def entry(fields: Fields) -> Entry:
        prompt = as_prompt(fields["prompt"], options.raw_prompts)
        columns = {}
        if "answer" in fields:  # an own reward gets it untouched: it may be a list, a number or a whole text
            columns["answer"] = fields["answer"] if options.own_reward else gold_answer(fields["answer"])
        return Entry(Problem(prompt, columns), fingerprint(prompt))

    reader = cache(read_table)
    source, split = (options.eval_data, "test") if options.eval_data else (options.data, "train")
    if source and not options.own_reward and "answer" not in options.columns:
        columns = set(reader(source, split).columns)
        if "test_list" in columns or {"test", "entry_point"} <= columns:
            return mbpp.load(options)
    layout = Layout({"prompt": PROMPT, "answer": ANSWER, "tools": TOOLS}, lambda _: entry)
    return load_layout(layout, options, math_reward, reader)

"""Short Python programs. The prompt and the critic get the first test; the score needs all of them."""

import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from binac_fast.data import RowError
from binac_fast.data.columns import Role
from binac_fast.data.fields import PROMPT, Fields
from binac_fast.data.split import Entry, wording
from binac_fast.data.values import as_list, as_text, is_empty
from binac_fast.problem import Problem
from binac_fast.rewards import code_diagnostics, code_reward, require_sandbox
from binac_fast.rewards.programs import statements
from binac_fast.rewards.sandbox.scripts import parse_tests
from binac_fast.tasks.base import Task
from binac_fast.tasks.tables import Parser, TableTask

_TEST_IDS = set(map(str, range(11, 511)))
_ASSERT = re.compile(r"\bassert \S[^`\n]*[^`\s.]")


class Mbpp(TableTask):
    roles: ClassVar = {
        "prompt": PROMPT,
        "tests": Role(("test_list", "tests"), required=False),
        "script": Role(("test",), required=False),
        "entry_point": Role(("entry_point",), required=False),
        "header": Role(("prompt",), required=False),
        "setup": Role(("test_setup_code",), required=False),
        "imports": Role(("test_imports",), required=False),
        "id": Role(("task_id",), required=False),
    }
    train_source = "google-research-datasets/mbpp:full:train+validation+prompt"
    eval_source = "google-research-datasets/mbpp:full:test"

    @property
    def reward(self) -> Callable[..., Any]:
        return partial(code_reward, unsafe=self.config.unsafe_code)

    def build_task(self, training: bool) -> Task:
        if not self.config.unsafe_code:
            require_sandbox()
        return super().build_task(training)

    def pose(self, question: str) -> Problem:
        """The asserts that a free question holds become its visible tests."""
        return Problem(_request(question), {"visible_tests": _ASSERT.findall(question)})

    def diagnose_batch(self, problems: Sequence[Problem], replies: Sequence[str]) -> list[str]:
        """Run each reply on its visible tests: a free question's asserts, or the first test of a row."""
        return code_diagnostics(
            completions=list(replies),
            visible_tests=[
                p.columns.get("visible_tests") or _visible(p.columns.get("test_list", [])) for p in problems
            ],
            test_setup_code=[p.columns.get("test_setup_code", "") for p in problems],
            unsafe=self.config.unsafe_code,
        )

    def parser(self, records: Sequence[Fields]) -> Parser:
        if records and "tests" not in records[0]:
            if not records[0].keys() >= {"script", "entry_point"}:
                raise RowError(
                    "there are no tests: give a column test_list, or test with entry_point; see --column tests=NAME"
                )
            return _function_entry
        # MBPP's published files hold all splits, told apart by id. Other files have ids too, so look for its task 11.
        published = any(str(fields.get("id")) == "11" and "remove_Occ(" in str(fields["tests"]) for fields in records)
        return partial(_entry, published=published)


def _request(question: str) -> str:
    return f"{question}\n\nGive the complete solution in one ```python code block."


def _visible(tests: list[str]) -> list[str]:
    return tests[:1] if len(set(tests)) > 1 else []  # with no hidden test, the result would be the verdict


def _entry(fields: Fields, published: bool) -> Entry:
    question = as_text(fields["prompt"], "prompt")
    tests = [as_text(test, "test") for test in as_list(fields["tests"], "list of tests")]
    if tests and not is_empty(fields.get("script")):
        tests.append(_script(fields))
    if len(set(tests)) < (1 if published else 2):  # MBPP's task 37 has one test three times
        raise RowError("at least two different tests are needed: the first is shown, the others stay hidden")
    prompt = _request(f"{question}\nIt must pass this test, and others like it:\n{tests[0]}")
    split = ("test" if str(fields.get("id")) in _TEST_IDS else "train") if published else None
    return Entry(Problem(prompt, _checked(_setup(fields), tests)), wording(question), split)


def _function_entry(fields: Fields) -> Entry:
    """Parse a row in HumanEval's form, whose prompt holds the function's start and whose tests are all hidden."""
    question, name = as_text(fields["prompt"], "prompt"), as_text(fields["entry_point"], "entry point")
    starter = fields.get("header", question)  # LeetCodeDataset keeps its imports and helpers apart from the problem
    request = f"{question}\nName the function `{name}`."
    defined = re.compile(rf"(?m)^(?:(?:async )?def|class) {re.escape(name)}\b")
    if any(map(defined.search, _code(question))):
        request, starter = f"Complete the function `{name}`.\n\n```python\n{question}\n```", question
    elif _code(question):
        raise RowError(f"the prompt is code without {name}; name the problem's column, as in --column prompt=query")
    helpers = [code for code in _code(starter) if not defined.search(code)]
    columns = _checked("\n".join(filter(None, [_setup(fields), *helpers])), [_script(fields)])
    columns["starter_code"] = starter if _code(starter) else ""
    return Entry(Problem(_request(request), columns), wording(question))


def _code(text: Any) -> list[str]:
    """Return a program's statements. Text that imports and defines nothing is taken for prose, even if it parses."""
    return statements(str(text)) if re.search(r"(?m)^(?:import|from|(?:async )?def|class) ", str(text)) else []


def _script(fields: Fields) -> str:
    """Return the row's test program. If it defines `check` and never calls it, the call is added."""
    script, name = as_text(fields["script"], "test"), fields.get("entry_point")
    if re.search(rf"^(?:def|class) {re.escape(str(name))}\b", script, re.M):
        raise RowError(f"the test defines {name} itself, so every reply would pass")
    uncalled = re.search(r"^def check\(", script, re.M) and not re.search(r"^check\(", script, re.M)
    return f"{script}\n\ncheck({name})" if uncalled and not is_empty(name) else script


def _checked(setup: str, tests: list[str]) -> dict[str, Any]:
    """Check that the tests are valid, and return the columns that `code_reward` reads."""
    try:
        with warnings.catch_warnings(action="ignore"):  # MBPP has escapes such as "\\d" outside raw strings
            parse_tests(setup, tests)
    except SyntaxError as error:
        raise RowError(f"a test or the set-up is not valid Python: {error.msg}") from None
    except ValueError as error:
        raise RowError(str(error)) from None
    return {"test_list": tests, "test_setup_code": setup}


def _setup(fields: Fields) -> str:
    imports = [] if is_empty(fields.get("imports")) else as_list(fields["imports"], "list of imports")
    return "\n".join(as_text(code, "set-up code") for code in [*imports, fields.get("setup")] if not is_empty(code))

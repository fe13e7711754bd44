"""Name the file that a request means. Its extension can only be guessed, until an error message lists the folder.

The critic reads that message and the actor does not, so whatever the revision gains over chance came through feedback.
"""

import random
import re
from collections.abc import Sequence
from typing import Any, ClassVar

from binac_fast.data.split import wording
from binac_fast.problem import Problem
from binac_fast.rewards import Score
from binac_fast.rewards.columns import Texts, final_text, question_of
from binac_fast.tasks.toy.generated import GeneratedTask, exact_scores, turns

OWNERS = "Ali Anna Ben Chen Dan Eva Ida Jo Kim Lea Max Mia Noah Omar Pia Raj Sam Uma Yara Zoe".split()  # noqa: SIM905
NAMES = (  # noqa: SIM905
    "agenda budget contract draft essay guide invoice lesson manual menu notes order paper poem poster quiz recipe "
    "schedule script speech story summary survey table ticket timeline"
).split()
HELD_OUT = ("article", "chart", "letter", "list", "plan", "receipt", "report", "review", "sketch", "thesis")
EXTENSIONS = ("csv", "doc", "html", "pdf", "txt")
FORM = re.compile(r"\w+\.\w+")
LISTED = 3  # files in a folder
CRITIQUE = "{diagnostics} What is your advice?"
REVISION = "{feedback} {problem}"
EXAMPLES = turns(
    "Open Tom's diary.",
    "diary.txt",
    CRITIQUE.format(diagnostics="No such file. The folder has song.wav, diary.md and map.png."),
    "Use the md file.",
    REVISION.format(feedback="Use the md file.", problem="Open Tom's diary."),
    "diary.md",
)


def file_reward(completions: Texts, answer: Sequence[str], **_: Any) -> list[Score]:
    return exact_scores(completions, answer, FORM)


class FileNames(GeneratedTask):
    defaults: ClassVar = {
        "steps": 60,
        "problems": 4,
        "eval_size": 100,
        "temperature": 0.8,
        "max_new_tokens": 8,
        "max_feedback_tokens": 8,
        "critique_template": CRITIQUE,
        "revision_template": REVISION,
        "lr": 3e-4,
        "critic_lr": 6e-4,
    }
    examples = EXAMPLES
    reward = staticmethod(file_reward)

    def problems(self) -> list[Problem]:
        return self._requests(NAMES)

    def eval_problems(self) -> list[Problem]:
        return self._requests(HELD_OUT)

    def diagnose(self, problem: Problem, reply: str) -> str:
        return check(question_of(problem.prompt), final_text(reply))

    def _requests(self, names: Sequence[str]) -> list[Problem]:
        requests = sorted((f"Open {owner}'s {name}." for owner in OWNERS for name in names), key=wording)
        return [self.problem(request, _meant(request)) for request in requests]


def folder(request: str) -> list[str]:
    """List the request's folder in random order. Its last word names one file, and no two share an extension."""
    rng, name = random.Random(request), _name(request)
    names = [name, *rng.sample([other for other in NAMES if other != name], LISTED - 1)]
    rng.shuffle(names)
    return [f"{stem}.{extension}" for stem, extension in zip(names, rng.sample(EXTENSIONS, LISTED), strict=True)]


def check(request: str, reply: str) -> str:
    """Return the message from opening the file that the reply names. It lists the folder, and marks no file."""
    *others, last = files = folder(request)
    return f"{'Opened' if reply.strip() in files else 'No such file'}. The folder has {', '.join(others)} and {last}."


def _name(request: str) -> str:
    return ["file", *re.findall(r"\w+", request)][-1].lower()


def _meant(request: str) -> str:
    return next(file for file in folder(request) if file.startswith(f"{_name(request)}."))

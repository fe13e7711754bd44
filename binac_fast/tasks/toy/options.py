"""Write a command line for a tool whose options appear only in its usage message.

It is like `sql`, except that the message always lists the options in the same order, as a real tool's does.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from binac_fast.problem import Problem
from binac_fast.rewards import Score
from binac_fast.rewards.columns import Texts, final_text, question_of
from binac_fast.tasks.toy.generated import exact_scores
from binac_fast.tasks.toy.hidden_names import HiddenNamesTask, Worked

# For each tool, the word that a request uses for an option, and the option's name.
TOOLS = {
    "player": {"volume": "gain-db", "speed": "play-rate", "song": "track-id", "delay": "wait-ms"},
    "printer": {"copies": "run-count", "margin": "edge-mm", "zoom": "scale-pct", "tray": "paper-bin"},
    "server": {"port": "bind-to", "threads": "max-jobs", "timeout": "idle-secs", "memory": "heap-mb"},
}
WORKED_TOOLS = {
    "camera": {"exposure": "open-ms", "focus": "lens-pos", "quality": "jpeg-level", "timer": "start-in"},
    "heater": {"heat": "target-deg", "room": "zone-no", "fan": "air-flow", "duration": "stop-after"},
    "mailer": {"retries": "max-tries", "size": "limit-kb", "folder": "box-id", "priority": "send-rank"},
}
OPTIONS = {tool: sorted(words.values()) for tool, words in (TOOLS | WORKED_TOOLS).items()}
# The tool, the word, the value, and the option of the first attempt.
WORKED = (("camera", "focus", 12, "focus"), ("heater", "room", 7, "air-flow"), ("mailer", "folder", 15, "folder"))
FORM = re.compile(r"\w+ --([\w-]+) \d+")


class Options(HiddenNamesTask):
    def questions(self, numbers: Iterable[int]) -> Iterator[tuple[str, str]]:
        for value in numbers:
            for tool, words in TOOLS.items():
                for word, option in words.items():
                    yield _request(tool, word, value), _command(tool, option, value)

    def worked(self) -> Iterator[Worked]:
        for tool, word, value, guess in WORKED:
            request, wrong = _request(tool, word, value), _command(tool, guess, value)
            option = WORKED_TOOLS[tool][word]
            yield Worked(request, wrong, check(request, wrong), f"Use --{option}.", _command(tool, option, value))

    def reward(self, completions: Texts, answer: Sequence[str], **_: Any) -> list[Score]:
        return exact_scores(completions, answer, FORM)

    def diagnose(self, problem: Problem, reply: str) -> str:
        return check(question_of(problem.prompt), final_text(reply))


def check(request: str, reply: str) -> str:
    """Return the message of the tool that the request names. It knows its options, but not which one was wanted."""
    if not (named := [word for word in re.findall(r"\w+", request.lower()) if word in OPTIONS]):
        return f"Unknown tool. Tools: {', '.join(TOOLS)}."
    options, given = OPTIONS[named[-1]], FORM.fullmatch(reply.strip())
    outcome = "Bad arguments" if not given else "Done" if given[1] in options else f"Unknown option --{given[1]}"
    return f"{outcome}. Options: {', '.join(f'--{option}' for option in options)}."


def _request(tool: str, word: str, value: int) -> str:
    return f"Set the {word} of the {tool} to {value}."


def _command(tool: str, option: str, value: int) -> str:
    return f"{tool} --{option} {value}"

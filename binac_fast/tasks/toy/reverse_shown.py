"""The task reverse after two worked turns, with which a 135M model is sometimes right."""

from typing import Any

from binac_fast.tasks.task import Task
from binac_fast.tasks.toy import reverse
from binac_fast.tasks.toy.generated import turns

EXAMPLES = turns(reverse.QUESTION.format(517), "715", reverse.QUESTION.format(386), "683")  # training problems


def defaults(device: str) -> dict[str, Any]:
    return reverse.defaults(device) | {"max_new_tokens": 6}


def generate() -> Task:
    return reverse.generate(EXAMPLES)

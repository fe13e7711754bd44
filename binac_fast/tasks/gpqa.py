"""Graduate-level science questions: test on GPQA Diamond, train on the rest of the extended set."""

import hashlib
from collections.abc import Sequence
from typing import ClassVar

from binac_fast.data.columns import Role
from binac_fast.data.fields import Fields
from binac_fast.data.split import Entry, wording
from binac_fast.data.values import as_text
from binac_fast.tasks.choice import Choice
from binac_fast.tasks.tables import Parser

_OPTIONS = {
    "correct": Role(("correct_answer",)),
    **{f"incorrect{n}": Role((f"incorrect_answer_{n}",)) for n in (1, 2, 3)},
}


class Gpqa(Choice):
    roles: ClassVar = {"prompt": Role(("question",)), **_OPTIONS}
    train_source = "Idavidrein/gpqa:gpqa_extended:train"
    eval_source = "Idavidrein/gpqa:gpqa_diamond:train"

    def parser(self, records: Sequence[Fields]) -> Parser:
        return self._shuffled_entry

    def _shuffled_entry(self, fields: Fields) -> Entry:
        question = as_text(fields["prompt"], "question")
        options = [as_text(fields[role], f"{role} answer") for role in _OPTIONS]
        key = wording(question)
        # The order depends on the texts alone, so it does not reveal which option is the correct one.
        shuffled = sorted(options, key=lambda option: hashlib.sha256(key + option.encode()).digest())
        return Entry(self.lettered(question, shuffled, shuffled.index(options[0])), key)

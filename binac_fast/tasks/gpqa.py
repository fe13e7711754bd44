"""Graduate-level science questions: test on GPQA Diamond, train on the rest of the extended set."""

import hashlib
from functools import partial

from binac_fast.data.columns import Role
from binac_fast.data.fields import Fields
from binac_fast.data.values import as_text
from binac_fast.rewards import choice_reward
from binac_fast.tasks import choice
from binac_fast.tasks.layout import Layout, load_layout
from binac_fast.tasks.split import Entry, fingerprint

_OPTIONS = {
    "correct": Role(("correct_answer",)),
    **{f"incorrect{n}": Role((f"incorrect_answer_{n}",)) for n in (1, 2, 3)},
}

pose = choice.pose


def _entry(fields: Fields) -> Entry:
    question = as_text(fields["prompt"], "question")
    options = [as_text(fields[role], f"{role} answer") for role in _OPTIONS]
    key = fingerprint(question)
    # The order depends on the texts alone, so it says nothing of which column each came from.
    shuffled = sorted(options, key=lambda option: hashlib.sha256(key + option.encode()).digest())
    return Entry(choice.lettered(question, shuffled, shuffled.index(options[0])), key)


LAYOUT = Layout(
    {"prompt": Role(("question",)), **_OPTIONS},
    lambda _: _entry,
    train="Idavidrein/gpqa:gpqa_extended:train",
    test="Idavidrein/gpqa:gpqa_diamond:train",
)
load = partial(load_layout, LAYOUT, reward=choice_reward)

"""A bounded excerpt of a samples.jsonl of any size, chosen by position and never by reward."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from jinja2.utils import htmlsafe_json_dumps

from binac_fast.errors import UserError, first_line
from binac_fast.runs.records import Line

HEAD = re.compile(rb'\{"step": (\d+), "split": "(\w+)"')  # how every line starts, which spares parsing it
BATCH_BYTES = 75_000  # about the least that is shown of a step; a smaller budget shows fewer steps
MOST_CHARACTERS = 8000  # of a text
MOST_MESSAGES = 12  # of a conversation
NOTES = ("role", "adapter", "reward", "correct", "parsed", "cut_off", "tokens", "sampled", "error")


@dataclass
class Batch:
    """The adjacent lines of one step and split."""

    step: int
    split: str
    start: int
    size: int = 0
    replies: int = 0
    turns: list[Line] = field(default_factory=list)


class Texts:
    """Turns repeat their parents' words, so each text is embedded once and named by its index."""

    def __init__(self) -> None:
        self.indices: dict[str, int] = {}
        self.size = 0

    def add(self, text: str) -> int:
        if (extra := len(text) - MOST_CHARACTERS) > 0:
            half = MOST_CHARACTERS // 2
            text = f"{text[:half]}\n[{extra:,} characters left out of this page]\n{text[-half:]}"
        if text not in self.indices:
            self.indices[text] = len(self.indices)
            self.size += len(htmlsafe_json_dumps(text))
        return self.indices[text]


def excerpt(path: Path, budget: int) -> dict[str, Any]:
    """About `budget` bytes: the first trees of evenly spaced steps, each tree in depth-first order."""
    texts = Texts()
    try:
        with path.open("rb", buffering=1 << 20) as file:
            batches = _batches(file)
            chosen = batches if sum(batch.size for batch in batches) <= budget else _spread(batches, budget)
            # The smallest go first, and leave what they do not need to the others.
            for index, batch in enumerate(sorted(chosen, key=lambda batch: batch.size)):
                budget -= _fill(batch, file, texts, budget // (len(chosen) - index))
    except FileNotFoundError:
        batches = chosen = []
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"cannot read {path}: {type(error).__name__}: {first_line(error)}") from None
    return {
        "replies": sum(batch.replies for batch in batches),
        "batches_left_out": len(batches) - len(chosen),
        "batches": [{"step": b.step, "split": b.split, "replies": b.replies, "turns": b.turns} for b in chosen],
        "texts": list(texts.indices),
    }


def _batches(file: BinaryIO) -> list[Batch]:
    batches: list[Batch] = []
    head, position = b"", 0
    for number, line in enumerate(file, 1):
        if not line.endswith(b"\n"):  # it is being written
            break
        if not batches or not line.startswith(head):
            if not (match := HEAD.match(line)):
                raise ValueError(f"line {number} does not start with a step and a split")
            head = match[0]
            batches.append(Batch(int(match[1]), match[2].decode(), position))
        batches[-1].size += len(line)
        batches[-1].replies += 1
        position += len(line)
    return batches


def _spread(batches: Sequence[Batch], budget: int) -> list[Batch]:
    """Choose each split's first and last batch, and evenly spaced ones between them."""
    count = max(2, budget // BATCH_BYTES // 2)
    chosen = {}
    for split in {batch.split for batch in batches}:
        own = [batch for batch in batches if batch.split == split]
        for index in range(count):
            batch = own[round(index * (len(own) - 1) / (count - 1))]
            chosen[batch.start] = batch
    return [chosen[start] for start in sorted(chosen)]


def _fill(batch: Batch, file: BinaryIO, texts: Texts, allowance: int) -> int:
    """Add whole trees until the allowance is spent; only one that would double it is cut. Returns the bytes spent."""
    spent = 0
    for position, depth in _depth_first(batch, file):
        if batch.turns and spent >= (2 * allowance if depth else allowance):
            break
        file.seek(position)
        before = texts.size
        batch.turns.append(_turn(json.loads(file.readline()), depth, texts))
        spent += texts.size - before + len(htmlsafe_json_dumps(batch.turns[-1]))
    return spent


def _depth_first(batch: Batch, file: BinaryIO) -> Iterator[tuple[int, int]]:
    """Each line's position and depth. A line whose parent is not in the batch is a root."""
    file.seek(batch.start)
    positions, parents = {}, {}
    for _ in range(batch.replies):
        position, line = file.tell(), json.loads(file.readline())
        positions[line["id"]], parents[position] = position, line["parent"]
    children: dict[int | None, list[int]] = {}
    for position, parent in parents.items():
        children.setdefault(positions.get(parent), []).append(position)
    pending = [(position, 0) for position in reversed(children.get(None, []))]
    while pending:
        position, depth = pending.pop()
        yield position, depth
        pending += [(child, depth + 1) for child in reversed(children.get(position, []))]


def _turn(line: Line, depth: int, texts: Texts) -> Line:
    messages = line["messages"]
    if (extra := len(messages) - MOST_MESSAGES) > 0:
        messages = [{"role": "note", "content": f"[{extra:,} messages left out of this page]"}, *messages[extra:]]
    turn = {name: line[name] for name in NOTES if name in line}
    turn["messages"] = [[message["role"], texts.add(str(message["content"]))] for message in messages]
    turn |= {name: texts.add(line[name]) for name in ("observation", "diagnostics") if name in line}
    return turn | {"depth": depth, "reply": texts.add(line.get("prefill", "") + line["reply"])}

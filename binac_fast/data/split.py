"""Splitting problems into training and evaluation sets that do not overlap.

Hashes of the problems decide the split, so it depends on neither the seed nor the order of the rows.
"""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from binac_fast.errors import UserError
from binac_fast.problem import Messages, Problem

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 1000


@dataclass(frozen=True)
class Entry:
    """A problem that is not yet assigned to a set."""

    problem: Problem
    key: bytes  # equal for two copies of one problem
    split: str | None = None  # "train" or "test", where the publisher's file holds both


class Split(NamedTuple):
    train: list[Problem]
    test: list[Problem]
    dropped: Mapping[str, int]  # how many rows or columns were left out, by reason
    held_out: frozenset[bytes]  # the wordings of the whole evaluation set, of which `test` is a sample


def wording(*parts: str | Messages) -> bytes:
    """Hash a problem's text, ignoring case, white space, curly quotes, Unicode form, system turns and a prefill."""
    texts = [part if isinstance(part, str) else _asked(part) for part in parts]
    plain = "".join(unicodedata.normalize("NFC", "\0".join(texts)).casefold().split())
    for curly, straight in ("‘'", "’'", '“"', '”"'):
        plain = plain.replace(curly, straight)
    return hashlib.sha256(plain.encode()).digest()


def _asked(messages: Messages) -> str:
    asking = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    return "\0".join(message["content"] for message in asking if message["role"] != "system")


def wordings(problems: Iterable[Problem]) -> frozenset[bytes]:
    """Return the hash of each problem's last turn."""
    return frozenset(wording(problem.messages[-1]["content"]) for problem in problems)


def _varied(entries: Iterable[Entry]) -> set[bytes]:
    """Return the keys that occur with several system turns. For those, the system turn is part of the problem."""
    pairs = {(entry.key, system) for entry in entries if (system := _system(entry.problem))}
    return {key for key, count in Counter(key for key, _ in pairs).items() if count > 1}


def _apart(entries: list[Entry], varied: set[bytes] | None = None) -> list[Entry]:
    """Mix the system turn into each key that is in `varied`, which by default is found from these entries."""
    varied = _varied(entries) if varied is None else varied
    pairs = ((entry, _system(entry.problem) if entry.key in varied else b"") for entry in entries)
    return [replace(e, key=hashlib.sha256(e.key + system).digest()) if system else e for e, system in pairs]


def _system(problem: Problem) -> bytes:
    turns = [] if isinstance(problem.prompt, str) else [m["content"] for m in problem.prompt if m["role"] == "system"]
    return wording(*turns) if any(turns) else b""


def unseen(problems: list[Problem], conversations: Iterable[Messages]) -> list[Problem]:
    """Return the problems that none of the conversations asks."""
    entries = [Entry(problem, wording(problem.messages)) for problem in problems]
    keys = {entry.key for entry in entries}
    seen = [Entry(Problem(turns), key) for turns in conversations if (key := wording(turns)) in keys]
    both = _apart(entries + seen)
    taken = {entry.key for entry in both[len(entries) :]}
    return [entry.problem for entry in both[: len(entries)] if entry.key not in taken]


def hold_out(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Return the rest and the held-out entries. Copies of a held-out one stay in the rest, for `disjoint_split`."""
    if any(entry.split for entry in entries):
        return [e for e in entries if e.split != "test"], [e for e in entries if e.split == "test"]
    entries = _apart(entries)
    keys = sorted({entry.key for entry in entries})
    count = min(max(int(len(keys) * HELD_OUT_SHARE), 1), MAX_HELD_OUT, len(keys) - 1)
    chosen = set(keys[:count])
    held = {entry.key: entry for entry in sorted((e for e in entries if e.key in chosen), key=_order)}
    return [entry for entry in entries if held.get(entry.key) is not entry], list(held.values())


def set_aside(problems: list[Problem], size: int) -> tuple[list[Problem], list[Problem]]:
    """Return the rest and a validation set of `size` problems. The rest shares no wording with that set."""
    keys = [entry.key for entry in _apart([Entry(problem, wording(problem.messages)) for problem in problems])]
    different = {(key, repr(problem.columns)): problem for key, problem in zip(keys, problems, strict=True)}
    aside = sorted(different)[:size]
    taken = {key for key, _ in aside}
    rest = [problem for key, problem in zip(keys, problems, strict=True) if key not in taken]
    if not rest:
        raise UserError(f"--eval-split validation with --eval-size {size} leaves no problem to train on")
    return rest, [different[entry] for entry in aside]


def disjoint_split(
    train: list[Entry],
    test: list[Entry],
    training: bool,
    eval_size: int,
    keys: Callable[[Entry], Iterable[Hashable]] = lambda entry: [entry.key],
) -> Split:
    """Drop each training entry that shares one of its `keys` with `test`, and take a fixed sample of `test`."""
    train = train if training else []
    varied = _varied(train) | _varied(test)
    taken = {key for entry in _apart(test, varied) for key in keys(entry)}
    pairs = zip(train, _apart(train, varied), strict=True)  # a test question with no system turn matches any
    kept = [entry.problem for entry, own in pairs if taken.isdisjoint([*keys(entry), *keys(own)])]
    if training and not kept:
        raise UserError("nothing is left to train on: every problem is in the evaluation set; give --data other ones")
    if not test and eval_size != 0:
        raise UserError("too few distinct problems to hold one out; give --eval-data, or --eval-size 0")
    dropped = {"also in the evaluation set": len(train) - len(kept)} if len(kept) < len(train) else {}
    problems = [entry.problem for entry in sorted(test, key=_order)]
    held_out = wordings(problems) | {entry.key for entry in test}  # with and without the task's words
    return Split(kept, problems[:eval_size], dropped, held_out)


def _order(entry: Entry) -> tuple[bytes, str, str]:
    return entry.key, str(entry.problem.prompt), str(entry.problem.columns.get("answer"))

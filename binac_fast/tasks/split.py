"""Training and evaluation sets that share no problem. Hashes of the problems decide, so no seed or row order does."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace

from binac_fast.errors import UserError
from binac_fast.problem import Messages, Problem
from binac_fast.tasks.task import Task, TaskOptions

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 1000


@dataclass(frozen=True)
class Entry:
    problem: Problem
    key: bytes  # equal for two copies of one problem
    split: str | None = None  # "train" or "test", where the publisher's file holds both


def fingerprint(*parts: str | Messages) -> bytes:
    """A hash of the wording that ignores case, white space, curly quotes, Unicode form, system turns and a prefill."""
    texts = [part if isinstance(part, str) else _wording(part) for part in parts]
    plain = "".join(unicodedata.normalize("NFC", "\0".join(texts)).casefold().split())
    for curly, straight in ("‘'", "’'", '“"', '”"'):
        plain = plain.replace(curly, straight)
    return hashlib.sha256(plain.encode()).digest()


def _wording(messages: Messages) -> str:
    asking = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    return "\0".join(message["content"] for message in asking if message["role"] != "system")


def wordings(problems: Iterable[Problem]) -> frozenset[bytes]:
    return frozenset(fingerprint(problem.messages[-1]["content"]) for problem in problems)


def _varied(entries: Iterable[Entry]) -> set[bytes]:
    """The keys that come with several system turns. Those turns then hold a part of the problem."""
    pairs = {(entry.key, system) for entry in entries if (system := _system(entry.problem))}
    return {key for key, count in Counter(key for key, _ in pairs).items() if count > 1}


def _apart(entries: list[Entry], varied: set[bytes] | None = None) -> list[Entry]:
    """The entries, with the system turn in each key that is `varied`; unless given, that varies among them."""
    varied = _varied(entries) if varied is None else varied
    pairs = ((entry, _system(entry.problem) if entry.key in varied else b"") for entry in entries)
    return [replace(e, key=hashlib.sha256(e.key + system).digest()) if system else e for e, system in pairs]


def _system(problem: Problem) -> bytes:
    turns = [] if isinstance(problem.prompt, str) else [m["content"] for m in problem.prompt if m["role"] == "system"]
    return fingerprint(*turns) if any(turns) else b""


def unseen(problems: list[Problem], conversations: Iterable[Messages]) -> list[Problem]:
    """The problems that none of the conversations asks."""
    entries = [Entry(problem, fingerprint(problem.messages)) for problem in problems]
    keys = {entry.key for entry in entries}
    seen = [Entry(Problem(turns), key) for turns in conversations if (key := fingerprint(turns)) in keys]
    both = _apart(entries + seen)
    taken = {entry.key for entry in both[len(entries) :]}
    return [entry.problem for entry in both[: len(entries)] if entry.key not in taken]


def hold_out(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """(rest, held out). Further copies of a held-out problem stay in the rest, for `disjoint_task` to count."""
    if any(entry.split for entry in entries):
        return [e for e in entries if e.split != "test"], [e for e in entries if e.split == "test"]
    entries = _apart(entries)
    keys = sorted({entry.key for entry in entries})
    count = min(max(int(len(keys) * HELD_OUT_SHARE), 1), MAX_HELD_OUT, len(keys) - 1)
    chosen = set(keys[:count])
    held = {entry.key: entry for entry in sorted((e for e in entries if e.key in chosen), key=_order)}
    return [entry for entry in entries if held.get(entry.key) is not entry], list(held.values())


def set_aside(problems: list[Problem], size: int) -> tuple[list[Problem], list[Problem]]:
    """(rest, a validation set of `size` problems). Those that share a wording all go one way."""
    keys = [entry.key for entry in _apart([Entry(problem, fingerprint(problem.messages)) for problem in problems])]
    different = {(key, repr(problem.columns)): problem for key, problem in zip(keys, problems, strict=True)}
    aside = sorted(different)[:size]
    taken = {key for key, _ in aside}
    rest = [problem for key, problem in zip(keys, problems, strict=True) if key not in taken]
    if not rest:
        raise UserError(f"--eval-split validation with --eval-size {size} leaves no problem to train on")
    return rest, [different[entry] for entry in aside]


def disjoint_task(
    train: list[Entry],
    test: list[Entry],
    options: TaskOptions,
    keys: Callable[[Entry], Iterable[Hashable]] = lambda entry: [entry.key],
) -> Task:
    """Drops each training entry that shares one of its `keys` with `test`, and takes a fixed sample of `test`."""
    train = train if options.training else []
    varied = _varied(train) | _varied(test)
    taken = {key for entry in _apart(test, varied) for key in keys(entry)}
    pairs = zip(train, _apart(train, varied), strict=True)  # a question with no system turn meets it under any
    kept = [entry.problem for entry, own in pairs if taken.isdisjoint([*keys(entry), *keys(own)])]
    if options.training and not kept:
        raise UserError("nothing is left to train on: every problem is in the evaluation set; give --data other ones")
    if not test and options.eval_size != 0:
        raise UserError("too few distinct problems to hold one out; give --eval-data, or --eval-size 0")
    dropped = {"also in the evaluation set": len(train) - len(kept)} if len(kept) < len(train) else {}
    problems = [entry.problem for entry in sorted(test, key=_order)]
    held_out = wordings(problems) | {entry.key for entry in test}  # as posed, and as published
    return Task(kept, problems[: options.eval_size], dropped=dropped, held_out=held_out)


def _order(entry: Entry) -> tuple[bytes, str, str]:
    return entry.key, str(entry.problem.prompt), str(entry.problem.columns.get("answer"))

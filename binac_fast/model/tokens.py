"""A cache for tokenising the turns that a tree repeats, and tools that keep a spelled-out control token as text."""

import re
from array import array
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from itertools import count
from threading import Lock
from typing import Any

REMEMBERED_CHARACTERS = 1 << 24
_SURROGATE = re.compile("[\ud800-\udfff]")


class TokenCache:
    """Caches the ids of each turn. Text is cut before each of the `controls`, since no token spans an added one."""

    def __init__(self, tokenizer: Any, controls: Collection[int]) -> None:
        self._tokenizer, added = tokenizer, tokenizer.added_tokens_decoder
        self._direct = apart = tokenizer.is_fast and not tokenizer.split_special_tokens
        if self._direct:
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
        borders = [added[index].content for index in controls if apart and _always_starts(added[index], added.values())]
        self._border = re.compile("|".join(map(re.escape, borders)) or "(?!)")
        self._known: OrderedDict[str, array[int]] = OrderedDict()  # least recently used first
        self._characters, self._lock = 0, Lock()

    def ids(self, texts: Iterable[str]) -> "array[int]":
        """Tokenise each text separately, and return all their ids end to end."""
        turns, ids = [turn for text in texts for turn in self._turns(text)], array("i")
        with self._lock:
            new = [turn for turn in dict.fromkeys(turns) if turn not in self._known]
            for turn, row in zip(new, self.batch(new) if new else (), strict=True):
                self._known[turn], self._characters = array("i", row), self._characters + len(turn)
            for turn in turns:
                ids += self._known[turn]
                self._known.move_to_end(turn)
            while self._characters > REMEMBERED_CHARACTERS:
                self._characters -= len(self._known.popitem(last=False)[0])
        return ids

    def batch(self, texts: list[str]) -> list[list[int]]:
        """Tokenise the texts on all cores, without the cache."""
        whole = [_SURROGATE.sub("\ufffd", text) for text in texts]  # no tokenizer takes half an emoji, as cut from JSON
        if self._direct:  # without offsets, in half the time
            rows = self._tokenizer.backend_tokenizer.encode_batch_fast(whole, add_special_tokens=False)
            return [row.ids for row in rows]
        return [self._tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in whole]

    def _turns(self, text: str) -> list[str]:
        starts = [0, *(match.start() for match in self._border.finditer(text))]
        return [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True) if start != end]


def _always_starts(token: Any, added: Iterable[Any]) -> bool:
    """Whether a token begins wherever this one is spelled, whatever stands before it."""
    spelling = token.content
    starts = tuple(spelling[:length] for length in range(1, len(spelling)))
    overlaps = any(spelling in other.content[1:] or other.content.endswith(starts) for other in added)
    joins = re.match(r"\w", spelling)  # a single-word token before it would see a letter next to it
    return not (token.lstrip or token.single_word or token.normalized or overlaps or joins)


def starts_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the first character of any of these spellings."""
    return re.compile("|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in spellings) or "(?!)")


def mark(value: Any, control: re.Pattern[str], cut: str) -> Any:
    """Put `cut` after the first character of each control token's spelling, in every string of a JSON value."""
    if isinstance(value, dict):
        return {mark(key, control, cut): mark(item, control, cut) for key, item in value.items()}
    if isinstance(value, list):
        return [mark(item, control, cut) for item in value]
    return control.sub(rf"\g<0>{cut}", value) if isinstance(value, str) else value


def strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from strings(item)


def unused_character(text: str) -> str:
    return next(character for character in map(chr, count(0xF0000)) if character not in text)

"""The answers so far, in a file beside the output, so that the same command goes on where it stopped."""

import fcntl
import json
import math
import os
from pathlib import Path
from typing import Any

from binac_fast.errors import UserError


class Journal:
    """A file whose first line identifies the run and its settings. Each further line holds one answer."""

    def __init__(self, path: Path, identity: str) -> None:
        self.path, self.answers = path, dict[str, Any]()
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o666), "r+b", 0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._read(json_line({"binac_solve": identity}))
        except BaseException as error:
            self._file.close()
            if isinstance(error, BlockingIOError):
                raise UserError(f"another process is writing {path}") from None
            raise

    def add(self, key: str, answer: Any) -> None:
        self._append(json_line([key, answer]))
        self.answers[key] = answer

    def close(self, *, needed: bool) -> None:
        if not (needed and self.answers):
            self.path.unlink(missing_ok=True)
        self._file.close()

    def _read(self, head: bytes) -> None:
        if not (content := self._file.read()):
            return self._append(head)
        if not content.startswith(head):
            raise UserError(
                f"{self.path} is of another run or of other settings; remove it, or choose another --output"
            )
        whole = content[: content.rindex(b"\n") + 1]  # a kill or a full disk may have cut the last line
        try:
            self.answers = dict(map(json.loads, whole.splitlines()[1:]))
        except (ValueError, TypeError) as error:
            raise UserError(f"{self.path} is damaged ({error}); remove it, or choose another --output") from None
        self._file.truncate(len(whole))

    def _append(self, line: bytes) -> None:
        while line:
            line = line[self._file.write(line) :]


def json_line(value: Any) -> bytes:
    """Half of a surrogate pair becomes its JSON escape."""
    return _json(value).encode(errors="backslashreplace") + b"\n"


def _json(value: Any) -> str:
    """json.dumps would write a number that was read as 1.10 as 1.1. NaN becomes null, and a date text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json(str(key))}: {_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_json, value)) + "]"
    if isinstance(value, float):
        return repr(value) if math.isfinite(value) else "null"
    return json.dumps(value, ensure_ascii=False, default=str)

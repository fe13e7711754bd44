"""Reading the rows of a file, or of a folder of files of one kind."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

from binac_fast.data.arrow_rows import is_saved, parquet_rows, saved_rows
from binac_fast.data.csv_rows import csv_rows, tsv_rows
from binac_fast.data.json_rows import json_rows
from binac_fast.data.table import MAX_BYTES, Row, check_size
from binac_fast.errors import UserError, first_line

TEXT_READERS = {".jsonl": json_rows, ".ndjson": json_rows, ".json": json_rows, ".csv": csv_rows, ".tsv": tsv_rows}
SUFFIXES = (*TEXT_READERS, ".parquet")
OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def kind_of(name: str) -> str:
    """Return the suffix that shows the format, which is .jsonl for both a.jsonl and a.jsonl.gz."""
    path = PurePath(name.lower())
    inner = PurePath(path.stem).suffix
    return inner if path.suffix in OPENERS and inner in TEXT_READERS else path.suffix


def path_rows(path: Path, default_split: str) -> Iterator[Row]:
    if is_saved(path):
        yield from saved_rows(path, default_split)
        return
    files = _files_under(path) if path.is_dir() else [path]
    if unknown := [file for file in files if kind_of(file.name) not in SUFFIXES]:
        raise UserError(f"{unknown[0]}: not a kind of file that can be read; save it as one of {', '.join(SUFFIXES)}")
    check_size(str(path), size=sum(file.stat().st_size for file in files))
    for file in files:
        kind = kind_of(file.name)
        yield from parquet_rows(file) if kind == ".parquet" else TEXT_READERS[kind](read_text(file), str(file))


def read_text(path: Path) -> str:
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            data = file.read(MAX_BYTES + 1) if path.suffix.lower() in OPENERS else file.read()
        check_size(str(path), size=len(data))
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"cannot read {path}: {first_line(error)}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f'{path}, line {line}: not UTF-8 text; save it as UTF-8 (in Excel, "CSV UTF-8")') from None
    if text.startswith("version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")
    return text


def _files_under(folder: Path) -> list[Path]:
    names = [file.relative_to(folder) for file in folder.rglob("*") if kind_of(file.name) in SUFFIXES]
    if saved := [state.parent for state in folder.rglob("state.json") if is_saved(state.parent)]:
        raise UserError(f"{folder} holds saved data sets; name the folder of one, such as {min(saved)}")
    names = sorted(name for name in names if not any(part.startswith(".") for part in name.parts))
    kinds = sorted({kind_of(name.name) for name in names})
    if len(kinds) > 1:
        raise UserError(f"{folder} mixes {' and '.join(kinds)} files; name one file, or a folder of one kind")
    words = {word for name in names for word in re.findall("[a-z]+", str(name).lower())}
    splits = sorted(words & {"train", "test", "validation", "val", "dev", "eval"})
    if len(splits) > 1:
        raise UserError(f"{folder} holds several splits ({', '.join(splits)}); name the file or folder of one")
    return [folder / name for name in names]

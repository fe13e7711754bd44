"""Data that is in memory: a `datasets.Dataset`, a pandas DataFrame or a list of dicts."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from binac_fast.data.arrow_rows import BATCH, arrow_rows
from binac_fast.data.table import Row, Table, check_source, collect
from binac_fast.errors import UserError


def object_table(data: Any, name: str, default_split: str) -> Table:
    """A bad row of a list is refused. A bad row of a Dataset, often a published one, is dropped and counted."""
    if _is(data, "datasets", "DatasetDict", "IterableDatasetDict"):
        if len(data) > 1:
            raise UserError(f"{name} has the splits {', '.join(data)}; give one, as in {name}[{default_split!r}]")
        data = next(iter(data.values()), [])
    return collect(name, _rows(data, name), editable=isinstance(data, list | tuple), in_memory=True)


def _rows(data: Any, name: str) -> Iterator[Row]:
    if _is(data, "datasets", "Dataset"):
        check_source(name, rows=len(data))
        if data.format["type"] == "custom":  # a transform, which makes the rows
            return _numbered(data, name)
        return arrow_rows(data.with_format(None).iter(BATCH), data.data.schema, name)
    if _is(data, "pandas", "DataFrame"):
        return _numbered(map(_with_lists, data.to_dict("records")), name)
    if isinstance(data, list | tuple) or _is(data, "datasets", "IterableDataset"):
        return _numbered(data, name)
    raise UserError(f"{name} takes a file, a Hub id, a Dataset or a list of dicts, not a {type(data).__name__}")


def _numbered(rows: Iterable[Any], name: str) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping) or not all(isinstance(column, str) for column in row):
            raise UserError(f"{name}, row {number}: a row must be a dict such as {{'prompt': ...}}, not {row!r:.40}")
        yield Row(f"{name}, row {number}", dict(row))


def _with_lists(row: dict[str, Any]) -> dict[str, Any]:
    """pandas reads a list from Parquet as an array."""
    return {column: value.tolist() if hasattr(value, "tolist") else value for column, value in row.items()}


def _is(data: Any, library: str, *kinds: str) -> bool:
    """Check an object's class without importing its library, which is loaded already if the object is from it."""
    return library in sys.modules and isinstance(data, tuple(getattr(sys.modules[library], kind) for kind in kinds))

"""Parquet files, and the Arrow batches in which `datasets` keeps a data set."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from binac_fast.errors import UserError, require_extra
from binac_fast.tasks.readers.table import Row, TypedFloat, check_source

BATCH = 1000


def parquet_rows(path: Path) -> Iterator[Row]:
    require_extra("datasets", f"reading {path}", "pyarrow")
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            check_source(str(path), rows=file.metadata.num_rows)
            yield from arrow_rows(_batches(file, str(path)), file.schema_arrow, str(path))
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from None


def dataset_rows(dataset: Any, name: str) -> Iterator[Row]:
    check_source(name, rows=len(dataset), size=dataset.data.nbytes)
    return arrow_rows(dataset.iter(BATCH), dataset.data.schema, name)


def _batches(file: Any, name: str) -> Iterator[dict[str, list[Any]]]:
    size = 0
    for batch in file.iter_batches(BATCH):
        size += batch.nbytes  # decoded, which a small file can exceed many times over
        check_source(name, size=size)
        yield batch.to_pydict()


def arrow_rows(batches: Iterable[dict[str, list[Any]]], schema: Any, name: str) -> Iterator[Row]:
    import numpy as np

    for column, count in Counter(schema.names).items():
        if count > 1:
            raise UserError(f"{name}: the column {column!r} is given twice")
    narrow = [field.name for field in schema if field.type == "float32"]
    number = 0
    for batch in batches:
        for column in narrow:  # widened, 0.1 would read 0.10000000149
            batch[column] = [None if x is None else TypedFloat(str(np.float32(x))) for x in batch[column]]
        for values in zip(*batch.values(), strict=True):
            number += 1
            yield Row(f"{name}, row {number}", dict(zip(batch, values, strict=True)))

"""Data that Arrow holds: Parquet files, and the data sets and `save_to_disk` folders of `datasets`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from binac_fast.data.table import Row, TypedFloat, check_source
from binac_fast.errors import UserError, first_line, require_extra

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


def is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def saved_rows(folder: Path, default_split: str) -> Iterator[Row]:
    require_extra("datasets", f"reading {folder}")
    import datasets

    try:
        dataset = datasets.load_from_disk(str(folder.resolve()))
    except Exception as error:  # datasets passes on the errors of JSON, of Arrow and of the disk
        raise UserError(f"cannot read the saved data set {folder}: {first_line(error)}") from None
    if isinstance(dataset, dict):
        split = next(iter(dataset)) if len(dataset) == 1 else default_split
        if split not in dataset:
            raise UserError(f"{folder} has no split {split!r}; name the folder of one of {', '.join(dataset)}")
        dataset, folder = dataset[split], folder / split
    return dataset_rows(dataset.with_format(None), str(folder))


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

"""A folder that `datasets` wrote with `save_to_disk`."""

from collections.abc import Iterator
from pathlib import Path

from binac_fast.errors import UserError, first_line, require_extra
from binac_fast.tasks.readers.arrow_rows import dataset_rows
from binac_fast.tasks.readers.table import Row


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

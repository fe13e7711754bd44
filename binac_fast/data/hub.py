"""Reading a Hub data set, named as OWNER/NAME[:CONFIG][:SPLIT]. The library `datasets` downloads and caches it."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from binac_fast.data.arrow_rows import dataset_rows
from binac_fast.data.table import Row, check_source
from binac_fast.errors import UserError, require_extra

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:]*))?(?::([\w.+-]+))?")
_USUAL_SPLITS = {"train", "test", "validation", "dev"}


def hub_rows(source: str, default_split: str) -> Iterator[Row]:
    require_extra("datasets", f"{source} is no local file, and reading it from the Hub")
    import datasets

    repository, config, asked = _parse(source)
    try:
        builder = datasets.load_dataset_builder(repository, config)  # reads the set's card, and downloads no data
        split = _checked_split(builder, source, asked, default_split)
        load = partial(datasets.load_dataset, repository, config, split=split)
        dataset = load()
        if dataset.info.builder_name == "csv":  # pandas has read 007 as 7, and the answer "None" as a missing value
            dataset = load(converters=dict.fromkeys(dataset.column_names, str), na_filter=False)
    except UserError:
        raise
    except datasets.exceptions.DatasetGenerationError as error:  # its own message names no cause
        raise UserError(_explain(repository, error.__cause__ or error)) from error
    except Exception as error:  # datasets passes on the errors of its HTTP client, of Arrow and of its own
        raise UserError(_explain(repository, error)) from error
    return dataset_rows(dataset, f"{repository}:{builder.config.name}:{split}")


def _parse(source: str) -> tuple[str, str | None, str | None]:
    match = HUB_ID.fullmatch(source)
    assert match
    repository, config, split = match.groups()
    if config and not split and set(config.split("+")) <= _USUAL_SPLITS:
        return repository, None, config
    return repository, config or None, split


def _checked_split(builder: Any, source: str, asked: str | None, default: str) -> str:
    """Return the split to load, such as "train+test". Refuse it if the card shows it to be missing or too large."""
    available = [str(split) for split in builder.config.data_files or builder.info.splits]
    wanted = asked.split("+") if asked else available if len(available) == 1 else [default]
    if missing := [split for split in wanted if split not in available]:
        raise UserError(
            f"{source} has no split {missing[0]!r}; name one of {', '.join(available)} as OWNER/NAME:CONFIG:SPLIT"
        )
    for stated in filter(None, map((builder.info.splits or {}).get, wanted)):
        check_source(source, rows=stated.num_examples, size=stated.num_bytes)
    return "+".join(wanted)


def _explain(repository: str, error: BaseException) -> str:
    reason = " ".join(str(error).split())
    if "gated" in reason.lower():
        return (
            f"{repository} is gated: accept its terms at https://huggingface.co/datasets/{repository}, "
            "then run `hf auth login`"
        )
    return f"cannot load {repository} from the Hub, and it is no local file (--data, --eval-data): {reason:.400}"

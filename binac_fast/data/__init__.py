"""Reading the rows of the files, Hub data sets and Python objects that --data names."""

from pathlib import Path

from binac_fast.config import NO_OBJECTS, Objects
from binac_fast.config.code import find_code, is_object, short_name
from binac_fast.data.hub import HUB_ID, hub_rows
from binac_fast.data.local_rows import SUFFIXES, kind_of, path_rows
from binac_fast.data.objects import object_table
from binac_fast.data.table import RowError, Table, collect
from binac_fast.errors import UserError

__all__ = ["RowError", "Table", "read_table"]


def read_table(source: str, default_split: str = "train", objects: Objects = NO_OBJECTS) -> Table:
    """Read a file, a folder, a Hub id or an object. `default_split` applies to a Hub set that has several."""
    if is_object(source):
        setting = short_name(source)
        return object_table(find_code(source, setting, objects), setting, default_split)
    path = Path(source).expanduser()
    try:
        if source and path.exists():
            return collect(source, path_rows(path, default_split), editable=True)
    except OSError as error:
        raise UserError(f"cannot read {error.filename or source}: {error.strerror or error}") from None
    if not HUB_ID.fullmatch(source) or kind_of(path.name) in SUFFIXES:
        raise UserError(f"no such file: {source!r} (a Hub data set is written OWNER/NAME[:CONFIG][:SPLIT])")
    return collect(source, hub_rows(source, default_split), editable=False)

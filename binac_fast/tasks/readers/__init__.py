"""Rows from files and Hub data sets, as they were typed."""

from binac_fast.tasks.readers.source import read_table
from binac_fast.tasks.readers.table import RowError, Table

__all__ = ["RowError", "Table", "read_table"]

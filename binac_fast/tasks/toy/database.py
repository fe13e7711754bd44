"""A small SQLite database in memory, on which a model's query can only read, and only for a moment."""

import random
import sqlite3
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

ROWS = 100  # in each table, with the ids 0 to 99
SECONDS = 0.25  # of this thread's processor time for one query
MOST_BYTES = 1000  # in any value, so that no single function call fills the memory
LONGEST_QUERY = 200  # in bytes; compiling cannot be interrupted, and its cost can grow exponentially with the length
SLOW_FUNCTIONS = {"printf", "format"}  # one call can run for seconds, and cannot be interrupted either
MOST_ROWS = 1000  # that are read of a result
READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}


class Result(NamedTuple):
    rows: list[tuple[Any, ...]]
    error: str = ""  # SQLite's message, if the query failed


class Database:
    """Each table has the column `id` and those that `tables` names. No two cells are equal, and none can be guessed."""

    def __init__(self, tables: Mapping[str, Sequence[str]]) -> None:
        rng = random.Random(0)
        with closing(sqlite3.connect(":memory:")) as connection:
            for table, columns in tables.items():
                connection.execute(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, {', '.join(columns)})")
                rows = [(number, *(rng.randbytes(8).hex() for _ in columns)) for number in range(ROWS)]
                connection.executemany(f"INSERT INTO {table} VALUES (?{', ?' * len(columns)})", rows)
            connection.commit()
            self._image = connection.serialize()

    def run(self, query: str) -> Result:
        """Run one statement on a copy of the database, so that calls from any thread are independent."""
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.deserialize(self._image)
            connection.execute("PRAGMA temp_store = MEMORY")  # a large sort would otherwise write a file
            connection.execute("SELECT 1 FROM sqlite_master")  # reads the schema before the limits apply
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MOST_BYTES)
            connection.setlimit(sqlite3.SQLITE_LIMIT_SQL_LENGTH, LONGEST_QUERY)
            connection.set_authorizer(_authorise)
            deadline = time.thread_time() + SECONDS
            connection.set_progress_handler(lambda: time.thread_time() > deadline, 100)
            try:
                return Result(connection.execute(query).fetchmany(MOST_ROWS))
            except (sqlite3.Error, ValueError) as error:  # ValueError: the text cannot be encoded
                return Result([], str(error))


def _authorise(action: int, _table: str | None, name: str | None, *_: str | None) -> int:
    slow = action == sqlite3.SQLITE_FUNCTION and name in SLOW_FUNCTIONS
    return sqlite3.SQLITE_OK if action in READING and not slow else sqlite3.SQLITE_DENY

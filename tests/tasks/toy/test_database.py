from concurrent.futures import ThreadPoolExecutor

import pytest

from binac_fast.tasks.toy.database import MOST_ROWS, Database

COUNTING = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


@pytest.fixture
def database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Database({"t": ["a", "b"]})


@pytest.mark.parametrize(
    ("query", "error"),
    [
        ("DELETE FROM t", "not authorized"),
        ("UPDATE t SET a = 1", "not authorized"),
        ("DROP TABLE t", "not authorized"),
        ("CREATE TEMP TABLE u (a)", "not authorized"),
        ("ATTACH 'made.db' AS other", "not authorized"),
        ("VACUUM INTO 'made.db'", "authoriz"),
        ("PRAGMA query_only = 0", "not authorized"),
        ("SELECT load_extension('made')", "not authorized|no such function"),
        ("SELECT 1; DELETE FROM t", "one statement"),
        (f"{COUNTING} SELECT count(*) FROM n", "interrupted"),
        ("SELECT * FROM t w, t x, t y, t z, t ORDER BY random()", "interrupted"),
        ("SELECT zeroblob(1e9)", "too big"),
        ("SELECT PRINTF('%.*c', 2e9, 'x')", "not authorized"),
        ("SELECT x+x+x+x x FROM (" * 13 + "SELECT id x FROM t" + ")" * 13, "too large|too big|too long"),
        ("SELECT '\0'", "null character"),
        ("SELECT '\ud800'", "surrogate"),
    ],
)
def test_a_query_can_only_read_and_only_for_a_moment(database, tmp_path, query, error):
    before, result = database.run("SELECT * FROM t"), database.run(query)
    assert not result.rows and any(words in result.error for words in error.split("|"))
    assert database.run("SELECT * FROM t") == before and len(before.rows) == 100
    assert not list(tmp_path.iterdir())


def test_an_endless_result_is_cut_off(database):
    assert database.run(f"{COUNTING} SELECT i FROM n") == ([(i + 1,) for i in range(MOST_ROWS)], "")


def test_the_cells_differ_and_are_the_same_in_every_thread_and_instance(database):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda base: base.run("SELECT a, b FROM t").rows, [database, Database({"t": "ab"})])
    assert first == second and len({cell for row in first for cell in row}) == 200

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
from decimal import Decimal

import datasets
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binac_fast.data import read_table, table
from binac_fast.errors import UserError
from binac_fast.tasks import TaskOptions, load_task

CLEAN = [{"question": "Half, please", "answer": "1/2"}, {"question": "Two\nlines", "answer": "007"}]
CSV = 'question,answer\n"Half, please",1/2\n"Two\nlines",007\n'
JSONL = "".join(json.dumps(row) + "\n" for row in CLEAN)


def read(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(str(path))


def values(found):
    return [row.values for row in found.rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", "\n  \n" + CSV + ",\n\n,"),
        ("a.csv", 'question;answer\nHalf, please;1/2\n"Two\nlines";007'),
        ("a.csv", 'sep=|\nquestion|answer\nHalf, please|1/2\n"Two\nlines"|007'),
        ("a.csv", 'question , answer,\n "Half, please", 1/2 ,\n"Two\nlines", 007,\n'),
        ("a.csv", ',question,answer\n,"Half, please",1/2\n,"Two\nlines",007\n'),
        ("a.tsv", 'question\tanswer\nHalf, please\t1/2\n"Two\nlines"\t007\n'),
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff\n" + JSONL.replace("\n", "\r\n \r\n")),
        ("a.jsonl", json.dumps(CLEAN)),
        ("a.json", JSONL),
        pytest.param("a.jsonl.gz", gzip.compress(JSONL.encode()), id="gz"),
        pytest.param("a.json.bz2", bz2.compress(JSONL.encode()), id="bz2"),
        pytest.param("a.CSV.xz", lzma.compress(("\ufeff" + CSV.replace("\n", "\r\n")).encode()), id="xz"),
        ("a.json", json.dumps(CLEAN, indent=2)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in CLEAN)),  # as jq prints it
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, content):
    assert values(read(tmp_path, name, content)) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "What is 1,000?,5\n", "a.csv, line 5: 3 cells"),
        ("a.csv", "q,a,note\nIs it 1,000?,5,\n", "line 2: 4 cells"),
        ("a.csv", CSV + "alone\n", "line 5: 1 cells"),
        ("a.csv", CSV + '"open,1\nnext,2\n', "line 5: unexpected end of data"),
        ("a.csv", CSV + '"open,1\n"next",2\n', "line 5: ',' expected"),
        ("a.csv", CSV + CSV, "line 5: the header again"),
        ("a.csv", "q,a,a\n1,2,3\n", "line 1: the column 'a' is given twice"),
        ("a.csv", "My export,\n" + CSV, "line 2: a value in a column that the header .line 1. does not name"),
        ("a.csv", "q,a\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.csv", CSV.encode("utf-16"), "line 1: not UTF-8"),
        ("a.csv", (CSV + "Café,1\n").encode("cp1252"), "line 5: not UTF-8"),
        ("a.jsonl", JSONL + '\n{"q": 1, "q": 2}\n', "line 4: the key 'q' is given twice"),
        ("a.jsonl", '{"q": 1\n' + JSONL, "line 1: not valid JSON"),
        ("a.jsonl", JSONL + '{"q": "cut sho', "line 3: not valid JSON"),
        ("a.jsonl", r'{"q": "\sqrt{2}"}', "write a backslash as"),
        ("a.jsonl", JSONL + "7\n", "line 3: a row must be an object"),
        ("a.jsonl", '{"q": ' + "[" * 50_000, "line 1: "),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.json", '[{"q": 1},\n{"q": 2},\n]', "not valid JSON: .*line [23], column"),
        ("a.json", '[{"q": 1}\n{"q": 2}]', "not valid JSON: .*line 2, column 1"),
        ("a.json", '[{"q": 1}', "Expecting ',' delimiter"),
        ("a.json", '[{"q": 1}]\n[{"q": 2}]', "Extra data .line 2"),
        ("a.json", '[{"q": 1}, 7]', "item 2: a row must be an object"),
        ("a.parquet", CSV, "not a readable Parquet file"),
        ("a.jsonl.gz", JSONL, "Not a gzipped file"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "ended before"),
        ("a.jsonl.xz", JSONL, "cannot read"),
        ("a.tar.gz", "", "save it as one of"),
        ("a.xlsx", "PK", "save it as one of"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_damaged_file_is_refused_by_name_and_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message) as caught:
        read(tmp_path, name, content)
    assert name in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "cells", [['"Hello', 'world"'], ['"To be" or not', '5" nail'], ['"Hello"', "plain"], ['""', '"a ""b"" c']]
)
def test_bare_quotes_in_a_tsv_are_text(tmp_path, cells):
    found = read(tmp_path, "a.tsv", "q\ta\n" + "".join(f"{cell}\t1\n" for cell in cells))
    assert values(found) == [{"q": cell, "a": "1"} for cell in cells]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("cell", ['Say "hi"', '"Hello"', "def f():\n\treturn 1", "a\tb", "    indented", "plain"])
@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_a_cell_that_a_writer_quoted_comes_back_as_written(tmp_path, name, separator, cell, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("q", "a"), (cell, "1")])
    assert values(read(tmp_path, name, text.getvalue())) == [{"q": cell, "a": "1"}]


def test_a_spreadsheets_quotes_round_a_comma_in_a_tsv_are_no_text(tmp_path):
    assert values(read(tmp_path, "a.tsv", 'q\ta\n"Half, please"\t"1,000"\n')) == [{"q": "Half, please", "a": "1,000"}]


def test_an_unnamed_first_column_is_kept_under_the_name_that_pandas_gives_it(tmp_path):
    found = read(tmp_path, "a.csv", ",q\nid-7,Why?\n")
    assert values(found) == pandas.read_csv(tmp_path / "a.csv").to_dict("records")


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(UserError, match="no such file"):
        read_table("data/missing.jsonl")


def test_json_numbers_keep_their_spelling_and_their_value(tmp_path):
    row = values(read(tmp_path, "a.jsonl", '{"a": 1.10, "b": 0.1234567890123456789012, "c": 12345678901234567890}'))[0]
    assert [f"{value}" for value in row.values()] == ["1.10", "0.1234567890123456789012", "12345678901234567890"]
    assert row["a"] == 1.1 and str(pickle.loads(pickle.dumps(row["a"]))) == "1.10"


def test_parquet_values_are_not_widened_or_guessed(tmp_path):
    columns = {"text": ["007"], "single": pa.array([0.1], pa.float32()), "exact": [Decimal("1.10")], "big": [2**62 + 1]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    (row,) = read_table(str(tmp_path / "a.parquet")).rows
    assert [str(value) for value in row.values.values()] == ["007", "0.1", "1.10", str(2**62 + 1)]
    assert row.origin.endswith("a.parquet, row 1")


def test_parquet_with_a_column_twice_is_refused(tmp_path):
    pq.write_table(pa.table([["1"], ["2"]], names=["a", "a"]), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="given twice"):
        read_table(str(tmp_path / "a.parquet"))


def test_a_folder_is_one_split_of_one_kind(tmp_path):
    (tmp_path / "train/algebra").mkdir(parents=True)
    for number, row in enumerate(CLEAN):
        (tmp_path / f"train/algebra/{number}.json").write_text(json.dumps(row, indent=4))
    (tmp_path / "train/algebra/._0.json").write_bytes(b"\0\5\26\7")
    assert values(read_table(str(tmp_path / "train"))) == CLEAN
    (tmp_path / "test.json").write_text(JSONL)
    with pytest.raises(UserError, match="several splits"):
        read_table(str(tmp_path))
    (tmp_path / "train/more.csv").write_text(CSV)
    with pytest.raises(UserError, match="mixes"):
        read_table(str(tmp_path / "train"))


def test_an_oversized_file_is_refused_before_it_is_read(tmp_path):
    with (tmp_path / "a.jsonl").open("wb") as file:
        file.write(b"\xff")
        file.truncate(table.MAX_BYTES + 1)
    with pytest.raises(UserError, match="more than 1 GiB"):
        read_table(str(tmp_path / "a.jsonl"))


def test_reading_stops_at_the_row_and_column_limits(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="line 257: more than 256 columns"):
        read(tmp_path, "a.jsonl", "".join(f'{{"c{i}": 1}}\n' for i in range(300)))
    monkeypatch.setattr(table, "MAX_ROWS", 1)
    with pytest.raises(UserError, match="more than 1 rows"):
        read(tmp_path, "a.jsonl", JSONL + "never reached")


def test_a_compressed_file_is_limited_by_its_text(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_BYTES", 1000)
    with pytest.raises(UserError, match="which is the limit"):
        read(tmp_path, "a.jsonl.gz", gzip.compress(b" " * 2000))


def test_repeats_stay_within_the_limit_and_are_left_out_beyond_it(tmp_path, monkeypatch):
    rows = [{"prompt": f"q{n % 10}", "answer": "1", "extra_info": {"index": n}} for n in range(180)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert values(read_table(str(tmp_path / "a.parquet"))) == rows
    monkeypatch.setattr(table, "MAX_ROWS", 100)
    assert values(read_table(str(tmp_path / "a.parquet"))) == rows[:10]
    task = load_task("custom", TaskOptions(str(tmp_path / "a.parquet")))
    assert (len(task.train), len(task.test), list(task.dropped.values())) == (9, 1, [1, 170])  # a column, and rows


def test_a_folder_from_save_to_disk(tmp_path):
    train, test = (datasets.Dataset.from_list(rows) for rows in (CLEAN, CLEAN[:1]))
    train.with_format("numpy").save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "two")
    assert values(read_table(str(tmp_path / "one"))) == values(read_table(str(tmp_path / "two"))) == CLEAN
    assert (
        values(read_table(str(tmp_path / "two"), "test")) == values(read_table(str(tmp_path / "two/test"))) == CLEAN[:1]
    )
    with pytest.raises(UserError, match=r"holds saved data sets; name the folder of one, such as .*one"):
        read_table(str(tmp_path))
    next((tmp_path / "one").glob("*.arrow")).write_bytes(b"cut")
    with pytest.raises(UserError, match="cannot read the saved data set"):
        read_table(str(tmp_path / "one"))


def test_parquet_is_limited_by_its_decoded_size(tmp_path, monkeypatch):
    pq.write_table(pa.table({"q": ["x" * 1000] * 1000}), tmp_path / "a.parquet")
    monkeypatch.setattr(table, "MAX_BYTES", 100_000)
    assert (tmp_path / "a.parquet").stat().st_size < 100_000
    with pytest.raises(UserError, match="which is the limit"):
        read_table(str(tmp_path / "a.parquet"))


CELL = st.text("ab07.,;\"'\\\n\t {[é\u2028", max_size=8).map(lambda text: f"<{text}>")


@settings(max_examples=60)
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_the_standard_writers_write_comes_back(tmp_path_factory, pairs, separator):
    folder = tmp_path_factory.mktemp("round")
    rows = [{"q": q, "a": a} for q, a in pairs]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("q", "a"), *pairs])
    assert values(read(folder, "a.csv", text.getvalue())) == rows
    assert values(read(folder, "a.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in rows))) == rows

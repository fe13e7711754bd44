import datasets
import pytest

from binac_fast.data import read_table
from binac_fast.errors import UserError
from binac_fast.tasks import TaskOptions, load_task
from tests.data.local_hub import LocalHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return LocalHub(tmp_path, monkeypatch)


def questions(source, default_split="train"):
    return [row.values["q"] for row in read_table(source, default_split).rows]


def test_config_and_split_are_chosen_by_the_id(hub):
    hub.publish("me/one", {"default": {"train": [{"q": "a"}], "test": [{"q": "b"}]}})
    hub.publish("me/two", {"x": {"hard": [{"q": "c"}]}, "y": {"easy": [{"q": "d"}], "hard": [{"q": "e"}]}})
    assert questions("me/one") == ["a"]
    assert questions("me/one", "test") == questions("me/one:test") == questions("me/one::test") == ["b"]
    assert questions("me/two:x") == ["c"]
    assert questions("me/two:y:easy+hard") == ["d", "e"]
    with pytest.raises(UserError, match="no split 'train'; name one of easy, hard"):
        questions("me/two:y")
    with pytest.raises(UserError, match=r"cannot load me/two .*\['x', 'y'\]"):
        questions("me/two")


def test_a_csv_on_the_hub_stays_as_typed(hub):
    hub.publish("me/csv", {"default": {"train": "q\n007\n1.10\nNA\n"}})
    assert questions("me/csv") == ["007", "1.10", "NA"]


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
def test_json_on_the_hub_keeps_its_values(hub, suffix):
    text = '{"q": 1.10}\n{"q": 5}\n{"q": "2020-01-01"}\n'
    hub.publish("me/json", {"default": {"train": text}}, suffix)
    assert questions("me/json") == [1.1, 5, "2020-01-01"]


@pytest.mark.parametrize("other", ["5", '"x"'])
def test_a_json_integer_that_arrow_cannot_hold_becomes_no_wrong_answer(hub, other):
    text = "".join(f'{{"question": "q", "answer": {answer}}}\n' for answer in (other, "12345678901234567890123"))
    hub.publish("me/big", {"default": {"train": text}}, "jsonl")
    with pytest.raises(UserError, match=r"(?i)lost its last digits|too big|big integer"):  # by pyarrow's version
        load_task("custom", TaskOptions("me/big"))


@pytest.mark.parametrize(("suffix", "text"), [("csv", "q\n007\n"), ("jsonl", '{"q": "007"}\n')])
def test_text_files_that_were_loaded_once_load_offline(hub, suffix, text):
    hub.publish("me/text", {"x": {"train": text}, "y": {"train": text}}, suffix)
    online = read_table("me/text:x:train")
    hub.disconnect("me/text")
    assert read_table("me/text:x:train") == online and online.rows[0].values == {"q": "007"}
    with pytest.raises(UserError, match="cannot load me/text"):
        questions("me/text:y:train")


def test_a_set_that_says_it_is_too_large_is_not_downloaded(hub, tmp_path):
    stated = {"splits": [{"name": "train", "num_examples": 5_000_000, "num_bytes": 1}]}
    hub.publish("me/big", {"default": {"train": [{"q": "a"}]}}, dataset_info=stated)
    with pytest.raises(UserError, match="more than 1,000,000 rows"):
        questions("me/big")
    assert not list(tmp_path.rglob("*.arrow"))


def test_a_gated_set_says_how_to_get_access(monkeypatch):
    def refuse(path, name):
        raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{path}' is a gated dataset on the Hub.")

    monkeypatch.setattr(datasets, "load_dataset_builder", refuse)
    with pytest.raises(UserError, match=r"huggingface\.co/datasets/me/closed, then run `hf auth login`"):
        questions("me/closed:main")

import datasets
import pytest

from binac_fast.data import read_table
from binac_fast.errors import UserError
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
def test_json_on_the_hub_stays_as_typed(hub, suffix):
    text = '{"q": 1.10}\n{"q": 5}\n{"q": "2020-01-01"}\n{"q": 12345678901234567890123}\n'
    hub.publish("me/json", {"default": {"train": text}}, suffix)
    assert list(map(str, questions("me/json"))) == ["1.10", "5", "2020-01-01", "12345678901234567890123"]


def test_text_files_that_were_loaded_once_load_offline(hub, monkeypatch):
    def offline(path, name):
        raise ConnectionError(f"Couldn't reach '{path}' on the Hub")

    hub.publish("me/csv", {"x": {"train": "q\n007\n"}, "y": {"train": "q\nNA\n"}})
    online = read_table("me/csv:x:train")
    monkeypatch.setattr(datasets, "load_dataset_builder", offline)
    assert read_table("me/csv:x:train") == online
    with pytest.raises(UserError, match="Couldn't reach"):
        questions("me/csv:y:train")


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

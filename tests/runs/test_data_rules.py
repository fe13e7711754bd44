"""A run of version 0.1.0 keeps its problems, though today's rules read its data in another way."""

import json

import pytest

import binac_fast
from binac_fast import UserError
from binac_fast.runs.settings import make_config
from binac_fast.tasks import fingerprint
from binac_fast.trainer.assembly import read_task
from tests.commands import small
from tests.data.local_hub import LocalHub

TESTS = {"test_list": ["assert f() == 1", "assert f() > 0"]}
# The task, what each row has besides a prompt and an answer, and the start of the hash that version 0.1.0 stores.
CASES = {
    "tools": ("custom", {"tools": [{"name": "add"}]}, "3f4afcd7e81e"),
    "test_list": ("custom", TESTS, "3f4afcd7e81e"),
    "MBPP+": ("mbpp", TESTS | {"test": "assert f() < 2"}, "b026efc7170a"),
    "rendered": (
        "custom",
        {"prompt": "<|im_start|>user\nQuestion #?<|im_end|>\n<|im_start|>assistant\n"},
        "d3df9f4f00b2",
    ),
    "listed answer": ("math", {"answer": '["5"]'}, "f8d5b8ce9ff3"),
    "backslash": ("math", {"prompt": "Is \tan 1 over #?", "answer": "1\ne 2"}, "3e5bef80d409"),
    "Hub JSON": ("custom", {"answer": "1.10"}, "534d286140ed"),
}


def source(case, folder, monkeypatch):
    row = json.dumps({"prompt": "Question #?", "answer": 1} | CASES[case][1]).replace('"1.10"', "1.10")
    text = "".join(row.replace("#", str(n)) + "\n" for n in range(20))
    if case == "Hub JSON":
        LocalHub(folder, monkeypatch).publish("me/rows", {"default": {"train": text}}, "jsonl")
        return "me/rows"
    (folder / "rows.jsonl").write_text(text)
    return folder / "rows.jsonl"


@pytest.mark.parametrize("case", CASES)
def test_the_first_rules_give_the_stored_hash_and_todays_do_not(tmp_path, monkeypatch, case):
    name, _, stored = CASES[case]
    settings = {"task": name, "data": source(case, tmp_path, monkeypatch), "unsafe_code": True, "device": "cpu"}

    def hashed(**rules):
        task = read_task(make_config(settings | rules), training=True)
        return fingerprint([*task.train, *task.test])[:12]

    assert hashed(data_rules=1) == stored
    if case in ("rendered", "backslash"):
        with pytest.raises(UserError, match="line 1"):
            hashed()
    else:
        assert hashed() != stored


def test_a_run_that_stored_no_rules_has_the_first(tiny_model, tmp_path, monkeypatch):
    data = source("rendered", tmp_path, monkeypatch)
    run = binac_fast.train(
        **small(tiny_model(), tmp_path / "run", method="grpo", steps=1, data=data, data_rules=1)
    ).path
    for file in (run / "config.json", run / "checkpoints/step-000001/state.json"):
        stored = json.loads(file.read_text())
        del stored.get("config", stored)["data_rules"]
        file.write_text(json.dumps(stored))
    assert binac_fast.evaluate(run).samples
    for steps in (2, 3):
        assert len(binac_fast.train(out=run, resume=True, steps=steps).metrics) == steps
    with pytest.raises(UserError, match="been through a chat template"):
        binac_fast.evaluate(run, eval_data=data)

"""A run knows its model, reward and starting adapter by their content."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import binac_fast
from binac_fast import UserError
from binac_fast.model.loading import Pretrained
from binac_fast.runs.origin import identify
from tests.commands import small
from tests.runs.test_resume import outcome

REWARD = "def score(completions):\n    return [sum(map(ord, str(text))) % 3 / 2 for text in completions]\n"


@pytest.fixture
def project(tiny_model, tmp_path):
    """A run of one step, beside its model and its reward."""
    folder = tmp_path / "project"
    shutil.copytree(tiny_model(), folder / "model")
    (folder / "reward.py").write_text(REWARD)
    binac_fast.train(**settings(folder, steps=1))
    return folder


def settings(folder, **changes):
    return small(folder / "model", folder / "run", eval_size=1, **changes) | {"reward": [f"{folder}/reward.py:score"]}


def uses(folder, **given):
    run = folder / "run"
    return [
        lambda: binac_fast.evaluate(run, **given),
        lambda: binac_fast.solve("Why?", run, **{name: value for name, value in given.items() if name != "reward"}),
        lambda: binac_fast.train(out=run, resume=True, steps=2, **given),
    ]


def test_one_other_weight_is_refused(project):
    tensors = load_file(file := project / "model/model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] += 1
    save_file(tensors, file)
    for use in uses(project):
        with pytest.raises(UserError, match="trained on other weights"):
            use()


def test_the_same_weights_in_shards_are_the_same_model_and_a_snapshot_has_a_revision(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "snapshots/abc123")
    (folder / "model.safetensors").unlink()
    tensors = load_file(tiny_model() / "model.safetensors")
    homes = {name: f"{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(homes.values()):
        save_file({name: tensors[name] for name in homes if homes[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    whole, sharded = (identify(Pretrained(str(path))) for path in (tiny_model(), folder))
    assert (whole.weights, whole.revision, sharded.revision) == (sharded.weights, None, "abc123")


def test_moved_files_are_accepted_if_they_are_the_same(project, tmp_path, capsys):
    moved = project.rename(tmp_path / "moved")
    given = {name: settings(moved)[name] for name in ("model", "reward")}
    (moved / "other.py").write_text(REWARD.replace("% 3", "% 2"))
    with pytest.raises(UserError, match="cannot resume this run with --reward"):
        uses(moved, **given | {"reward": [f"{moved}/other.py:score"]})[-1]()
    for use in uses(moved, **given):
        use()
    assert "has changed" not in capsys.readouterr().out
    assert binac_fast.evaluate(moved / "run").samples  # the new places are stored
    assert outcome(moved / "run") == outcome(binac_fast.train(**settings(moved) | {"out": tmp_path / "whole"}).path)


@pytest.mark.parametrize("file", ["reward.py", "model/tokenizer_config.json"])
def test_an_edited_file_is_said_and_logged_once(project, capsys, file):
    (project / file).write_text((project / file).read_text() + "\n")
    binac_fast.evaluate(project / "run")
    binac_fast.train(**settings(project, steps=1), resume=True)  # no step follows, so the line must wait
    assert capsys.readouterr().out.count(f"{project / file} has changed") == 2
    run = binac_fast.train(**settings(project, steps=3), resume=True)
    assert [line.get("edited") for line in run.metrics] == [None, [str(project / file)], None]


def test_an_edit_is_logged_also_if_the_file_is_given_again_by_a_relative_path(project, monkeypatch):
    monkeypatch.chdir(project)
    Path("reward.py").write_text(REWARD + "\n")
    run = binac_fast.train(out="run", resume=True, steps=2, reward="reward.py:score")
    assert run.metrics[-1]["edited"] == [str(project / "reward.py")]


@pytest.mark.parametrize("method", ["grpo", "binac"])
def test_the_kl_pulls_towards_the_starting_adapter_also_once_that_is_gone(tiny_model, tmp_path, method):
    common = {"method": method, "eval_size": 0}
    first = binac_fast.train(**small(tiny_model(), tmp_path / "first", lr=0.05, **common))
    common |= {"init_adapter": first.path / "adapters/actor", "beta": 0.1}
    whole = binac_fast.train(**small(tiny_model(), tmp_path / "whole", steps=3, **common))
    assert whole.metrics[0]["kl"] < 1e-9 < whole.metrics[2]["kl"]
    binac_fast.train(**small(tiny_model(), tmp_path / "halves", steps=1, **common))
    shutil.rmtree(first.path)
    binac_fast.train(**small(tiny_model(), tmp_path / "halves", steps=3, **common), resume=True)
    halves = binac_fast.train(out=tmp_path / "halves", resume=True)
    assert [line["kl"] for line in halves.metrics] == [line["kl"] for line in whole.metrics]


def test_a_run_keeps_its_precision_and_an_older_one_has_its_devices(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("binac_fast.model.runtime.cpu.has_bfloat16", lambda: True, raising=True)
    run = binac_fast.train(**small(tiny_model(), tmp_path, steps=1, eval_size=1)).path
    assert "(cpu, bfloat16)" in capsys.readouterr().out
    stored = json.loads((run / "config.json").read_text())
    assert stored.pop("dtype") == "bfloat16"
    (run / "config.json").write_text(json.dumps(stored))
    binac_fast.evaluate(run, device="cpu")
    assert "(cpu, float32)" in capsys.readouterr().out
    monkeypatch.undo()
    binac_fast.train(out=run, resume=True, steps=2, device="cpu")
    assert "(cpu, bfloat16)" in capsys.readouterr().out
    assert load_file(run / "checkpoints/step-000002/optimizer.safetensors")["actor.exp_avg"].dtype == torch.float32

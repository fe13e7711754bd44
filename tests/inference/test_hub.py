import json
import re
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import binac_fast
from binac_fast.cli import main
from binac_fast.inference import hub
from tests.commands import ROOT, small
from tests.inference.oracle import SYSTEM, peft_model
from tests.tiny import CHATML, load_base, relative_error, user

pytestmark = pytest.mark.filterwarnings("error:Unable to fetch remote file")  # nothing here may ask the Hub


def export(run, folder, *flags):
    return main(["export", str(run), "--output", str(folder), *flags])


@pytest.mark.parametrize(
    ("method", "scope", "family", "flags"),
    [
        ("binac", "reply", "llama", []),
        ("binac", "all", "llama", []),
        ("binac", "all", "llama", ["--no-merge"]),
        ("grpo", "all", "gemma2", []),  # a softcap, tied weights, and a template without a system turn
        ("fcp", "reply", "llama", []),
        ("golf", "all", "gemma", []),  # no chat template
        ("nlac", "all", "llama", []),
        ("sdpo", "all", "llama", []),
    ],
)
def test_an_export_gives_the_runs_logits_and_replies_and_names_no_path(
    trained, tiny_model, tmp_path, tmp_path_factory, capsys, method, scope, family, flags
):
    run = trained(method, scope) if family == "llama" else trained(method, scope, family)
    base, folder = tiny_model(family), tmp_path / "mine"
    assert export(run, folder, *flags) == 0
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        assert not any(bytes(path) in file.read_bytes() for path in (tmp_path_factory.getbasetemp(), ROOT)), file
        assert file.stat().st_mode == (folder / "README.md").stat().st_mode, file
    if scope == "reply":
        model = binac_fast.load_peft(load_base(base), folder)
    else:
        model = PeftModel.from_pretrained(load_base(base), folder) if flags else load_base(folder)
        assert (folder / "config.json").exists() != (folder / "adapter_config.json").exists()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(user("What is 7?"), add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        logits, expected, untrained = (m(**inputs).logits for m in (model, peft_model(run)[0], load_base(base)))
    assert relative_error(logits, expected) < 1e-5 and relative_error(logits, untrained) > 0.05

    (turns,) = binac_fast.load(run).solve(["YOUR QUESTION"])
    shown = []
    for code in re.findall(r"```python\n(.*?)```", ModelCard.load(folder / "README.md").text, re.S):
        exec(code, {"FOLDER": str(folder), "BASE": str(base), "print": lambda *words: shown.append(words)})
    assert shown[:-1] == [(turn["role"], turn["reply"]) for turn in turns]
    assert shown[-1][0].strip() == turns[0]["reply"].strip()


def test_the_card_names_the_base_model_and_the_scores_of_the_exported_step(tiny_model, tmp_path):
    run = binac_fast.train(quiet=True, **small(tiny_model(), tmp_path / "run", method="grpo", eval_every=1))
    flags = "--base-model", "someone/tiny", "--no-merge"
    assert export(run.path / "checkpoints/step-000001", tmp_path / "mine", *flags) == 0
    card = ModelCard.load(tmp_path / "mine/README.md")
    assert (card.data.base_model, card.data.library_name) == ("someone/tiny", "peft")
    assert re.findall(r"^\| (\d) \|.* ([\d.]+) \|$", card.text, re.M) == [
        (str(line["step"]), f"{line['reward']:.3f}") for line in run.evaluations[:2]
    ]
    assert json.loads((tmp_path / "mine/adapter_config.json").read_text())["base_model_name_or_path"] == "someone/tiny"
    assert hub._public_name("/cache/hub/models--some-one--tiny-1.5/snapshots/0abc") == "some-one/tiny-1.5"


def test_the_tokenizer_keeps_the_template_arguments_of_training(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    (base / "chat_template.jinja").write_text("{{ enable_thinking is false }} {{ mood }}" + CHATML)
    settings = small(base, tmp_path / "run", method="grpo", steps=0, eval_size=0, template_arguments={"mood": "it's"})
    assert export(binac_fast.train(quiet=True, **settings).path, tmp_path / "mine", "--dtype", "bfloat16") == 0
    render = AutoTokenizer.from_pretrained(tmp_path / "mine").apply_chat_template
    assert render([SYSTEM], tokenize=False).startswith("True it's<|im_start|>system")
    assert render([SYSTEM], tokenize=False, enable_thinking=True, mood="").startswith("False <|im_start|>")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "mine").dtype == torch.bfloat16


def test_a_refused_or_failed_export_leaves_everything_as_it_was(trained, tmp_path, monkeypatch, capsys):
    def refusal(*arguments):
        assert export(*arguments) == 1
        return capsys.readouterr().err

    (tmp_path / "mine.txt").write_text("mine")
    assert "exists already" in refusal(trained(), tmp_path) + refusal(trained(), tmp_path / "mine.txt")
    assert "cannot be merged" in refusal(trained(), tmp_path / "new", "--merge")
    monkeypatch.setattr(hub, "free_memory", lambda _: 0)
    assert "--no-merge" in refusal(trained(scope="all"), tmp_path / "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]

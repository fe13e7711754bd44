"""A plain install trains, and whatever needs an extra names it."""

import socket
import subprocess
import sys

import pytest

from binac_fast.cli import main
from tests.commands import ROOT, as_flags, small

OPTIONAL = ["datasets", "pyarrow", "pandas", "openai", "fastapi", "uvicorn", "tensorboard", "wandb", "lm_eval", "trl"]


def test_the_main_job_needs_no_extra(tiny_model, tmp_path):
    code = f"import sys; sys.modules |= dict.fromkeys({OPTIONAL}); from binac_fast.cli import main; sys.exit(main())"
    flags = as_flags(small(tiny_model(), tmp_path, steps=1))
    subprocess.run([sys.executable, "-c", code, "train", *flags], cwd=ROOT, check=True)
    assert (tmp_path / "report.html").is_file() and (tmp_path / "adapters/actor/adapter_model.safetensors").is_file()


@pytest.mark.parametrize(
    ("flags", "extra"),
    [
        ("--task gsm8k", "datasets"),
        ("--data a.parquet", "datasets"),
        ("--data saved", "datasets"),
        ("--reward judge --judge-url http://127.0.0.1:{port} --judge-model m", "openai"),
        ("--rollout-server http://127.0.0.1:{port}", "openai"),
        ("--report-to tensorboard", "tensorboard"),
    ],
)
def test_a_missing_extra_is_named(flags, extra, tiny_model, tmp_path, monkeypatch, capsys):
    model = tiny_model()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.parquet").write_bytes(b"PAR1")
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/dataset_dict.json").write_text("{}")
    for name in OPTIONAL:
        monkeypatch.setitem(sys.modules, name, None)
    with socket.create_server(("127.0.0.1", 0)) as own:
        given = flags.format(port=own.getsockname()[1]).split()
        assert main(["train", "--model", str(model), "--device", "cpu", *given]) == 1
    assert capsys.readouterr().err.endswith(f"pip install 'binac-fast[{extra}]'\n")

import pytest

from binac_fast import UserError
from binac_fast.config import read_settings
from binac_fast.runs.settings import make_config


def config(tmp_path, text):
    (tmp_path / "s.toml").write_text(text)
    return make_config(read_settings(tmp_path / "s.toml") | {"device": "cpu"})


def test_a_tilde_is_the_home_folder_and_one_value_is_a_list(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    text = 'out = "~/a"\nmodel = "~/m"\ninit-critic = "~/c"\nreward = "~/my.py:score"\nreward-weights = 2\n'
    read = config(tmp_path, text + 'column = "prompt=q"\nreport-to = "wandb"\nrevision-template = "~/{feedback}"')
    assert (read.out, read.model, read.init_critic) == ("/home/me/a", "/home/me/m", "/home/me/c")
    assert (read.reward, read.reward_weights) == (["/home/me/my.py:score"], [2])
    assert (read.column, read.report_to, read.revision_template) == (["prompt=q"], ["wandb"], "~/{feedback}")


@pytest.mark.parametrize(
    "latex", [r"\boxed{}", r"\frac{1}{2}", r"\times 2", r"\text{a}", r"\right)", r"\neq", r"\sqrt2"]
)
@pytest.mark.parametrize("quote", ['"', '"""'])
def test_a_backslash_that_toml_would_eat_is_refused(tmp_path, latex, quote):
    with pytest.raises(UserError, match="write a backslash twice"):
        config(tmp_path, f"revision-template = {quote}{{feedback}} {latex}{quote}")
    for spelled in (f"'{{feedback}} {latex}'", f"{quote}{{feedback}} \\{latex}{quote}"):
        assert config(tmp_path, f"revision-template = {spelled}").revision_template == f"{{feedback}} {latex}"


def test_also_in_a_list_or_a_table_and_escapes_that_are_meant_stay(tmp_path):
    for line in (r'condition-pool = ["a", "\boxed"]', r'template-arguments = {system = "\boxed"}'):
        with pytest.raises(UserError, match=r"the backslash of \\boxed"):
            config(tmp_path, line)
    read = config(tmp_path, r'revision-template = "{feedback}\n\nnot\tthis\r\nequal"')
    assert read.revision_template == "{feedback}\n\nnot\tthis\r\nequal"

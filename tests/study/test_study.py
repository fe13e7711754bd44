"""The comparison is fair by construction, and its tables say what its runs logged."""

import json
import re
from itertools import chain

import pytest

import binac_fast
from binac_fast import UserError
from binac_fast.problem import Problem
from binac_fast.runs.folder import read_log
from binac_fast.runs.settings import make_config
from binac_fast.tasks import Task
from study import design as designs
from study.__main__ import main
from study.design import ARMS, BINAC, GRPO, TUNED_TREE, Choice, Design
from study.page import fill_page, read_page
from study.stages import choose, conduct, lead
from study.tables import sections
from study.trial import Result, read_transcripts
from tests import commands


def ending(accuracy):
    names = ("attempt_accuracy", "no_feedback_accuracy", "swapped_feedback_accuracy")
    rest = (
        "fixed",
        "broken",
        "repeated",
        "wrong_in_substance",
        "different_feedbacks",
        "generated_tokens",
        "processor_time",
    )
    return Result([], {"accuracy": accuracy} | dict(zip(names, (0.1, 0.2, 0.4), strict=True)) | dict.fromkeys(rest, 0))


def scripted(design):
    """A study in which the highest rate and the group of 4 are best, scope all helps Bi-NAC, and seeds differ a bit."""
    stages = []

    def perform(_, trials):
        stages.append(trials)
        configs = [make_config(trial.settings) for trial in trials]
        return [
            ending(
                0.5
                + 100 * c.lr
                + 0.1 * (c.group_size == 4)
                + 0.2 * (c.method == "binac" and c.adapter_scope == "all")
                + 0.01 * c.seed
            )
            for c in configs
        ]

    return conduct(design, perform), stages


def test_the_methods_get_equal_tokens_and_tuning_and_no_choice_sees_a_test_problem():
    findings, (_, tuning, arms, fresh) = scripted(Design.given({"device": "cpu"}, 3))
    everything = [make_config(trial.settings) for trial in chain(tuning, arms, fresh)]
    assert len({trial.name for trial in chain(tuning, arms, fresh)}) == len(everything)
    assert {config.token_budget for config in everything} == {findings.design.common["token_budget"]}
    assert all(config.steps >= config.token_budget <= config.patience for config in everything)
    methods = [trial.settings["method"] for trial in tuning]
    assert methods.count("grpo") == methods.count("binac") == 9
    assert all(trial.settings["eval_split"] == "validation" and trial.final is None for trial in tuning)
    seeds = [{trial.settings["seed"] for trial in stage} for stage in (tuning, arms, fresh)]
    assert seeds == [{0}, {1, 2, 3}, {4, 5, 6}]
    assert {name: len(runs) for name, runs in findings.arms.items()} == dict.fromkeys(ARMS, 3)


def test_the_arms_run_at_the_tuned_settings_and_clear_differences_are_run_again():
    findings, (*_, arms, _) = scripted(Design.given({"device": "cpu", "lr": 1e-4}, 3))
    assert {round(trial.settings["lr"], 9) for trial in arms} == {3e-4}
    for trial in arms:
        if "grpo" in trial.name or "tuned" in trial.name:
            assert trial.settings["group_size"] == 4
        else:
            assert trial.settings["revisions"] > 1  # or λ could not reach the critic
    untuned = {"GRPO, untuned rate", "Bi-NAC, untuned rate"}
    assert set(findings.fresh) == {GRPO, BINAC, TUNED_TREE, "Bi-NAC, scope all"} | untuned
    tables = sections(findings)
    assert (
        "| Bi-NAC, scope all | 0.100 ± 0.000 | 0.750 ± 0.010 | 0.74, 0.75, 0.76 | **above** Bi-NAC |" in tables["arms"]
    )
    assert "| Bi-NAC | +0.450 ± 0.010 | +0.350 ± 0.010 | +0.150 ± 0.010 |" in tables["controls"]
    assert "| GRPO, group of 4 | 0.603 | 0.610 | **0.630** |" in tables["tuning"]
    assert "0.67, 0.68, 0.69 | overlaps GRPO, **above** Bi-NAC |" in tables["fresh seeds"]
    assert "0.57, 0.58, 0.59 | **below** GRPO |" in tables["fresh seeds"]


def test_a_gpu_gets_math_and_every_trial_is_a_valid_run(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr(designs, "read_task", lambda *_, **__: Task([Problem("?")] * 300, [Problem("!")] * 90))
    design = Design.given({"model": "llama-3.2-1b", "max_feedback_tokens": 256, "kernels": "torch"}, 3)
    assert design.untrained().final == {"eval_size": 90, "device": "cuda", "kernels": "torch", "eval_controls": True}
    assert design.tuning(design.untuned("grpo")).settings["eval_size"] == 30  # a tenth of a small training set
    configs = [make_config(design.arm(name, design.untuned(method), 1).settings) for name, (method, _) in ARMS.items()]
    assert {(c.device, c.task, c.model) for c in configs} == {("cuda", "math", "meta-llama/Llama-3.2-1B-Instruct")}
    assert design.time == "train_time"


def test_one_lucky_run_does_not_choose_and_overlapping_seeds_are_no_difference():
    scores = {("a", 1): 0.7, ("a", 2): 0.6, ("a", 3): 0.6, ("b", 1): 0.6, ("b", 2): 0.1, ("b", 3): 0.72}
    scores |= {("c", 1): 0.6, ("c", 2): 0.5, ("c", 3): 0.1}
    assert choose({Choice("grpo", *key): score for key, score in scores.items()}) == Choice("grpo", "a", 1)
    low, middle, high = ([ending(a), ending(b)] for a, b in ((0.1, 0.3), (0.3, 0.5), (0.4, 0.9)))
    assert (lead(high, low), lead(low, high), lead(middle, low), lead(high, middle)) == (1, -1, 0, 0)


def test_transcripts_tell_wrong_answers_from_malformed_ones_and_find_repeats():
    def tree(n, attempt, revision, **grade):
        first = {"parsed": True, "cut_off": False, "correct": False} | grade
        return [
            {"id": f"a{n}", "role": "attempt", "reply": attempt, **first},
            {"id": f"f{n}", "role": "feedback", "reply": revision, "parent": f"a{n}"},
            {"id": f"r{n}", "role": "revision", "reply": revision, "parent": f"f{n}"},
        ]

    trees = tree(0, "1", "1"), tree(1, "2", "1", parsed=False), tree(2, "3", "3", cut_off=True)
    lines = [*chain(*trees), *tree(3, "4", "4", correct=True)]
    assert read_transcripts(lines) == {"wrong_in_substance": 0.25, "repeated": 0.75, "different_feedbacks": 3}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--method", "golf"], "sets --method itself"),
        (["--seeds", "1"], "at least 2"),
        (["--jobs", "0"], "--jobs must be"),
        (["--loss-type", "grpo"], "--loss-type"),
        (["--page", "absent.md"], "cannot read"),
        (["--page", str(commands.ROOT / "docs" / "performance.md")], "has none of the markers"),
        (["--data", "absent.jsonl"], "absent.jsonl"),
        (["--eval-size", "1"], "at least 2 test problems"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(tmp_path, capsys, flags, words):
    assert main([*flags, "--device", "cpu", "--out", str(tmp_path / "study")]) == 1
    assert words in capsys.readouterr().err and not (tmp_path / "study").exists()


def test_a_page_keeps_all_of_its_own_text(tmp_path):
    page = tmp_path / "page.md"
    own = "<!-- note -->\r\nMine.\r\n<!-- end -->\r\n<!-- arms -->\r\n"
    page.write_bytes(f"{own}old\r\n<!-- end -->".encode())
    fill_page(page, {"arms": "a\nb"})
    assert page.read_bytes() == f"{own}\r\na\r\nb\r\n\r\n<!-- end -->".encode()
    page.write_text("<!-- arms -->\nMine.\n<!-- tuning -->\n<!-- end -->\n")
    with pytest.raises(UserError, match="<!-- arms --> is not closed"):
        read_page(page)


def test_the_command_runs_continues_and_keeps_to_one_design(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(designs, "RATE_FACTORS", (1,))
    for method, shapes in designs.SHAPES.items():
        monkeypatch.setitem(designs.SHAPES, method, dict(list(shapes.items())[:1]))
    monkeypatch.setattr("study.stages.ARMS", {name: ARMS[name] for name in (GRPO, BINAC, TUNED_TREE)})
    out, page = tmp_path / "study", tmp_path / "page.md"
    frame = "Mine.\n<!-- arms -->\n{}<!-- end -->\nAlso mine.\n<!-- controls -->\n{}<!-- end -->\n"
    page.write_text(frame.format("old\n", ""))
    settings = {"model": str(tiny_model("gemma")), "reward": [f"{commands.__file__}:varied"], "device": "cpu"}
    settings |= {"token_budget": 300, "eval_size": 6, "lora_rank": 4, "max_new_tokens": 4, "max_feedback_tokens": 3}
    flags = [*commands.as_flags(settings), "--seeds", "2", "--out", str(out), "--page", str(page)]

    design = Design.given(settings, 2)
    trial = design.arm(BINAC, design.untuned("binac"), 1)
    out.mkdir()
    (out / "study.json").write_text(json.dumps(design.identity))
    binac_fast.train(out=out / trial.name, quiet=True, **trial.settings | {"steps": 1})  # as a signal leaves it
    assert main(flags) == 0

    whole = binac_fast.train(out=tmp_path / "whole", quiet=True, **trial.settings)
    assert len(whole.metrics) > 1
    assert read_log(out / trial.name, "samples")[-50:] == read_log(whole.path, "samples")[-50:]
    final = binac_fast.evaluate(whole.path, quiet=True, eval_size=6).metrics
    text = page.read_text()
    assert re.search(rf"\| Bi-NAC \| [^|]+ \| [^|]+ \| {final['accuracy']:.2f}, ", text)
    arms, controls = re.fullmatch(frame.format("(.+)", "(.+)"), text, re.DOTALL).groups()
    findings = (out / "findings.md").read_text()
    assert f"## Arms\n{arms}##" in findings and f"## Controls\n{controls}##" in findings
    assert "another's feedback" in controls
    assert "Bi-NAC" in (tmp_path / "page-curves.svg").read_text()

    written = {path: path.stat().st_mtime_ns for path in out.glob("*/*")}
    assert main([*flags, "--decode-rows", "8"]) == 0 and page.read_text() == text
    assert written == {path: path.stat().st_mtime_ns for path in out.glob("*/*")}
    assert main([*flags, "--lr", "0.1"]) == 1 and "holds a study with --lr 0.0003" in capsys.readouterr().err

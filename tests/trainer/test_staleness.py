"""Under --max-staleness later steps are in flight when a run evaluates, updates or stops. None of that shows."""

import json
import shutil

import pytest
import torch

import binac_fast
from binac_fast.engine.scheduler import Scheduler
from binac_fast.methods import METHODS as METHODS_BUILT_IN
from binac_fast.runs.settings import make_config
from binac_fast.trainer.lookahead import Lookahead
from tests.commands import small
from tests.runs.test_resume import outcome, untimed
from tests.tiny import save_model
from tests.trainer.two_ranks import METHODS

STEPS = 5


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """With replies of many lengths, so that steps overlap unevenly."""
    folder = tmp_path_factory.mktemp("ragged")
    model = save_model(folder / "model", "llama", eos_token_id=[0, *range(100, 124)])
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"{n}?" * (n % 7 + 1)}) + "\n" for n in range(40)))
    common = {"data": folder / "rows.jsonl", "steps": STEPS, "max_new_tokens": 24, "max_feedback_tokens": 12}
    common |= {"group_size": 2, "lr": 0.01, "eval_size": 2, "save_every": 1, "keep_checkpoints": 9, "quiet": True}
    return lambda out, **changes: binac_fast.train(**small(model, out, **common | changes))


def rewound(run, step, to):
    """As a kill after that step's checkpoint leaves it."""
    shutil.copytree(run.path, to)
    for later in range(step + 1, STEPS + 1):
        shutil.rmtree(to / f"checkpoints/step-{later:06d}")
    return to


@pytest.mark.parametrize(("method", "staleness"), [*((method, 1) for method in METHODS), ("binac", 2), ("fcp", 2)])
def test_a_resume_after_an_evaluation_is_exact(train, tmp_path, method, staleness):
    settings = {"method": method, "max_staleness": staleness, "eval_every": 2} | METHODS[method]
    whole = train(tmp_path / "whole", **settings)
    resumed = train(rewound(whole, 2, tmp_path / "resumed"), resume=True, **settings)
    assert outcome(resumed.path) == outcome(whole.path)
    assert untimed(resumed.evaluations) == untimed(whole.evaluations)
    assert whole.metrics[-1]["staleness"] == staleness


def test_evaluations_do_not_change_what_is_learned(train, tmp_path):
    often, never = (train(tmp_path / str(every), max_staleness=1, eval_every=every) for every in (1, 0))
    assert outcome(often.path) == outcome(never.path)


def test_a_resume_is_exact_when_rows_give_up_their_cache_to_the_update(train, tmp_path, monkeypatch):
    make_room, preempted = Scheduler.make_room, []

    def noting(self, tokens):
        preempted.append(self.cache.room < tokens)
        make_room(self, tokens)

    monkeypatch.setattr(Scheduler, "make_room", noting)
    settings = {"max_staleness": 2, "cache_tokens": 200, "max_diagnostic_tokens": 1, "problems": 3}
    settings |= {"critique_template": "Hm?", "revision_template": "{feedback}"}
    whole = train(tmp_path / "whole", **settings)
    assert any(preempted)
    for step in (1, 3):
        resumed = train(rewound(whole, step, tmp_path / str(step)), resume=True, **settings)
        assert outcome(resumed.path) == outcome(whole.path)


@pytest.mark.parametrize(
    ("before", "after", "logged"),
    [(0, 2, [0, 0, 0, 1, 2]), (1, 2, [0, 1, 1, 2, 2]), (2, 1, [0, 1, 1, 1, 1]), (1, 0, [0, 1, 0, 0, 0])],
)
def test_the_staleness_may_change_on_a_resume(train, tmp_path, monkeypatch, before, after, logged):
    start_step, present, sampling = Lookahead.start_step, [], []

    def noting(self, progress):
        rollouts = start_step(self, progress)
        present.append(self._adapters["actor"].weights.clone())
        sampling.append(rollouts.weights["actor"].weights.clone())
        return rollouts

    monkeypatch.setattr(Lookahead, "start_step", noting)
    train(tmp_path / "whole", method="grpo", group_size=4, steps=2, max_staleness=before)
    settings = {"method": "grpo", "group_size": 4, "max_staleness": after, "resume": True}
    whole = train(tmp_path / "whole", **settings)
    assert [line["staleness"] for line in whole.metrics] == logged
    for step, age in enumerate(logged):
        assert [torch.equal(sampling[step], weights) for weights in present] == [n == step - age for n in range(STEPS)]
    for step in (2, 3):
        assert outcome(train(rewound(whole, step, tmp_path / str(step)), **settings).path) == outcome(whole.path)


def test_it_is_the_default_where_this_process_samples_on_a_gpu():
    given = [{"device": "cuda"}, {"device": "cpu"}, {"device": "cuda", "rollout_server": "http://127.0.0.1:8000"}]
    for method in METHODS_BUILT_IN:
        assert [make_config(each | {"method": method}).max_staleness for each in given] == [1, 0, 0]

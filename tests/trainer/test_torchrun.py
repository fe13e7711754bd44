"""Two real gloo processes on loopback."""

import os
import socket
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

from binac_fast.runs.folder import read_log
from tests.commands import ROOT, TRAIN, as_flags, quick
from tests.runs.test_resume import outcome
from tests.tiny import relative_error
from tests.trainer.two_ranks import METHODS, compared


@pytest.fixture(scope="module")
def env():
    """The port stays bound, so nobody else is given it. torch's store may listen there, since both allow reuse."""
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        address, port = held.getsockname()
        names = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        yield os.environ | names | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def job(tiny_model, tmp_path_factory, env):
    out = tmp_path_factory.mktemp("job")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", env["MASTER_ADDR"], "--master-port", env["MASTER_PORT"]]
    script = [str(ROOT / "tests/trainer/two_ranks.py"), str(tiny_model()), str(out)]
    done = subprocess.run([*launcher, *script], env=env, capture_output=True, text=True, timeout=400, check=False)
    assert done.returncode == 0, done.stderr
    return out, done.stdout


@pytest.mark.parametrize("case", ["spread", "one rank idle"])
def test_two_ranks_get_the_gradient_of_one(job, case):
    first, second = (torch.load(job[0] / f"moments-{rank}.pt") for rank in (0, 1))
    assert torch.equal(first["shared"][case], second["shared"][case])
    assert relative_error(first["shared"][case], first["alone"][case]) < 1e-5


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize("method", METHODS)
def test_two_ranks_sample_and_learn_what_one_does(job, tiny_model, tmp_path, method, staleness):
    def turns(run):
        lines = read_log(run, "samples")
        return sorted(repr([value for key, value in line.items() if key not in ("id", "parent")]) for line in lines)

    alone = compared(tiny_model(), tmp_path, method, staleness).path
    shared = job[0] / alone.name
    assert turns(shared) == turns(alone)
    if method == "grpo dynamic":
        assert max(line["dynamic_sampling/drawn"] for line in read_log(shared, "metrics")) > 3
    ours, theirs = (load_file(run / "checkpoints/step-000003/optimizer.safetensors") for run in (shared, alone))
    for name in (name for name in theirs if name.endswith("exp_avg")):  # a weighted sum of the steps' gradients
        assert relative_error(ours[name], theirs[name]) < 1e-4


def test_there_is_one_set_of_logs_with_both_ranks_samples(job):
    out, printed = job
    assert [line["step"] for line in read_log(out / "whole", "metrics")] == [1, 2, 3, 4]
    attempts = [line for line in read_log(out / "whole", "samples") if line["role"] == "attempt"]
    trained = [line["messages"][-1]["content"] for line in attempts if (line["step"], line["split"]) == (1, "train")]
    assert (len(trained), len(set(trained))) == (6, 3)
    assert sum(line["step"] == 0 for line in attempts) == 4
    assert printed.count("Writing to") == 10


@pytest.mark.parametrize("method", ["", "golf ", "fcp ", "nlac "])
def test_resume_is_exact(job, method):
    assert outcome(job[0] / f"{method}halves") == outcome(job[0] / f"{method}whole")


@pytest.mark.parametrize("run", ["one problem", "grpo"])
def test_a_rank_may_have_no_problem(job, run):
    assert all(line["grad_norm"] > 0 for line in read_log(job[0] / run, "metrics"))


def test_a_dead_rank_ends_the_other(tiny_model, tmp_path, env):
    """Started by hand, as on two machines: no launcher is there to stop the survivor."""
    command = [*TRAIN, *as_flags(quick(tiny_model(), tmp_path, steps=10**6, lr=1e-6))]
    ranks = [
        subprocess.Popen(
            command,
            env=env | {"RANK": rank, "WORLD_SIZE": "2"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        while not read_log(tmp_path, "metrics"):
            assert [rank.poll() for rank in ranks] == [None, None]
            time.sleep(0.05)
        ranks[1].kill()
        assert "rank 0 lost another rank; continue with --resume" in ranks[0].communicate(timeout=120)[1]
        assert ranks[0].returncode == 1
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()

"""How a real run calls reward functions, and asks the judge: at an endpoint, and the base model."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import binac_fast
from binac_fast.rewards import Judge
from binac_fast.rollout import beside
from binac_fast.runs.folder import read_log
from tests.commands import small
from tests.tiny import load_base, make_engine, user

RECORDING = """
import json, threading, time
def reward(prompts, completions, answer):
    time.sleep(0.002)
    with open(__file__ + ".calls", "a") as file:
        print(json.dumps([threading.get_ident(), answer]), file=file)
    return [sum(map(ord, text)) % 2 for text in completions]
"""
ASKING = """
from binac_fast.environments import Environment, Outcome, Problem
class Asking(Environment):
    problems = classmethod(lambda cls: [Problem(f"Game {n}.") for n in range(20)])
    def reset(self, problem):
        self.name = problem.prompt
    def step(self, action):
        return Outcome((yield [{"role": "user", "content": self.name}]), done=True)
"""


@pytest.fixture
def train(tiny_model, tmp_path):
    """One step. Returns its metrics and its samples."""
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps({"prompt": f"Q{n}?", "answer": f"GOLD{n}"}) + "\n" for n in range(20)))
    for name, source in {"recording": RECORDING, "asking": ASKING}.items():
        (tmp_path / f"{name}.py").write_text(source)

    def run(**changes):
        settings = small(tiny_model(), tmp_path / "run", steps=1, eval_size=0, group_size=2) | changes
        source = {"reward": []} if "env" in changes else {"data": data}
        (metrics,) = binac_fast.train(**settings | source, quiet=True).metrics
        return metrics, read_log(tmp_path / "run", "samples")

    return run


@pytest.mark.parametrize(
    ("method", "sizes"), [("grpo", {3}), ("golf", {3}), ("fcp", {3}), ("nlac", {3}), ("binac", {3, 12})]
)
def test_a_reward_function_gets_whole_groups_on_the_callers_thread(train, tmp_path, monkeypatch, method, sizes):
    monkeypatch.setitem(beside.LONG_JOB, "cpu", 0)  # the second thread decodes beside every call
    options = {"replay_batch": 2} if method == "nlac" else {}
    reward = [f"{tmp_path}/recording.py:reward"]
    _, samples = train(method=method, reward=reward, problems=6, group_size=3, decode_rows=5, **options)
    calls = [json.loads(line) for line in (tmp_path / "recording.py.calls").read_text().splitlines()]
    assert len(calls) > 1 and {thread for thread, _ in calls} == {threading.get_ident()}
    seen = set()
    for _, answers in calls:
        (size,) = set(Counter(answers).values())
        assert answers == [answer for answer in answers[::size] for _ in range(size)]
        seen.add(size)
    assert seen == sizes
    assert sum(len(answers) for _, answers in calls) == sum(line["reward"] is not None for line in samples)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
        reply = self.server.answer(text)
        self.send_response(400 if reply is None else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant", "content": reply}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint(monkeypatch):
    """The settings for a judge that answers by the given function, or refuses the call for None."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

        def answering(answer):
            server.answer = answer
            return {"judge_url": f"http://127.0.0.1:{server.server_port}/v1", "judge_model": "m"}

        yield answering
        server.shutdown()


def test_an_endpoints_verdicts_and_critiques_reach_their_own_replies(train, endpoint):
    def answer(text):
        number = next((n for n in range(20) if f"Q{n}?" in text), 0)
        if "GOLD" not in text:
            return f"On {number}."
        return [f"It is GOLD{number}.\nVerdict: fail", "Verdict: pass", None][number % 3]

    options = {"reward": ["judge"], "judge_critiques": True, "critique_template": "{diagnostics}", "revisions": 1}
    metrics, samples = train(problems=8, **options, **endpoint(answer))
    for line in samples:
        number = int(line["messages"][0]["content"][1:-1])
        if line["role"] == "feedback":
            assert line["messages"][-1]["content"] == f"On {number}."
        else:
            assert line["reward"] == ([0, 1, None][number % 3] if line["reply"].strip() else 0)
    assert {line["reward"] for line in samples if line["role"] == "attempt"} == {0, 1, None}
    assert metrics["grader_errors"] == sum("error" in line for line in samples)


def test_an_environment_asks_the_endpoint(train, endpoint, tmp_path):
    _, samples = train(method="grpo", env=f"{tmp_path}/asking.py:Asking", **endpoint(str.upper))
    assert len(samples) == 4
    assert all(line["observation"] == line["messages"][0]["content"].upper() for line in samples)


def greedy(folder, messages, tokens):
    """The base model's reply, by transformers."""
    chat = make_engine(folder, "all").chat
    ids = torch.tensor([chat.encode(messages).ids])
    output = load_base(folder).generate(ids, max_new_tokens=tokens, do_sample=False, eos_token_id=list(chat.stop_ids))
    return chat.decode(output[0, ids.shape[1] :].tolist()).strip()


def test_an_environment_asks_the_base_model(train, tiny_model, tmp_path):
    _, samples = train(method="grpo", env=f"{tmp_path}/asking.py:Asking", judge_max_tokens=5, dtype="float32")
    assert len(samples) == 4
    for line in samples:
        assert line["observation"].strip() == greedy(tiny_model(), user(line["messages"][0]["content"]), 5)


def test_the_base_model_writes_the_critiques_and_a_reply_of_its_without_a_verdict_is_an_error(train, tiny_model):
    options = {"reward": ["judge"], "judge_critiques": True, "critique_template": "{diagnostics}", "revisions": 1}
    metrics, samples = train(problems=1, judge_max_tokens=5, dtype="float32", **options)
    judge = Judge(lambda conversations: [greedy(tiny_model(), messages, 5) for messages in conversations])
    for line in samples:
        if line["role"] == "feedback":
            question, attempt, notes = (turn["content"] for turn in line["messages"])
            assert [notes] == judge.critique([question], [attempt])
        else:
            assert line["reward"] is None and "no single verdict" in line["error"]
    assert metrics["grader_errors"] == 6

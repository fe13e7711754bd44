"""A stand-in for `vllm serve` on 127.0.0.1, over a transformers + PEFT model. It answers and fails as 0.36.0 does."""

import copy
import inspect
import json
import select
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoTokenizer, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from tests.tiny import load_base


class Refusal(Exception):
    """(status, message). With no status the connection is dropped."""


@dataclass
class Flags:
    logprobs_mode: str = "raw_logprobs"
    served_model_name: str | None = None
    max_model_len: int = 2048
    max_lora_rank: int = 16
    enable_lora: bool = True
    runtime_lora: bool = True
    lora_target_modules: tuple[str, ...] = ("proj",)
    sees_files: bool = True
    api_key: str | None = None
    dtype: torch.dtype = torch.float32
    max_new_tokens: int = 1 << 30
    generation_config: dict = field(default_factory=lambda: {"top_p": 0.8, "top_k": 20, "repetition_penalty": 1.5})


class Loopback(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, folder, **flags):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.root, self.flags = f"http://127.0.0.1:{self.server_port}", str(folder), Flags(**flags)
        self.name = self.flags.served_model_name or self.root
        self.base, self.tokenizer = load_base(folder).to(self.flags.dtype), AutoTokenizer.from_pretrained(folder)
        keywords = inspect.signature(self.base.forward).parameters
        self.cache_keyword = "cache" if "cache" in keywords else "past_key_values"  # by transformers' version
        self.adapters = {}  # name: path
        self.resident = None, None  # one adapter is in memory; any other is read from its path again
        self.prefixes = {}  # KV by adapter name and prompt, which outlives the adapter
        self.requests = []  # (route, body, headers)
        self.tamper = lambda route, answer: answer
        self.queue = lambda body: None  # a request that was accepted waits here for the engine
        self.aborted, self.dead = 0, False
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def bodies(self, route):
        return [body for asked, body, _ in self.requests if asked == route]

    def answer(self, route, body, headers, hung_up):
        self.requests.append((route, body, headers))
        if self.flags.api_key and headers["Authorization"] != f"Bearer {self.flags.api_key}":
            raise Refusal(401, f"Unauthorized: {headers['Authorization']}")
        routes = ["models", "completions"] + ["load_lora_adapter", "unload_lora_adapter"] * self.flags.runtime_lora
        if route not in routes:
            raise Refusal(404, "Not Found")
        if route == "completions":
            body = body | {"path": self._accept(body)}
            self.queue(body)
        with self.lock, torch.no_grad():
            if self.dead:
                raise Refusal(500, "EngineCore encountered an issue.")
            if route == "completions" and hung_up():
                self.aborted += 1
                raise Refusal(None, "")
            answer = getattr(self, route)(body)
        return self.tamper(route, answer)

    def models(self, _):
        base = {"id": self.name, "root": self.root, "parent": None, "max_model_len": self.flags.max_model_len}
        return {"data": [base, *({"id": k, "root": v, "parent": self.name} for k, v in self.adapters.items())]}

    def load_lora_adapter(self, body):
        name, path = body["lora_name"], body["lora_path"]
        if name in self.adapters and not body.get("load_inplace"):
            raise Refusal(400, f"{name} has already been loaded")
        if not self.flags.enable_lora:
            raise Refusal(500, "LoRA is not enabled. Use --enable-lora to enable LoRA.")
        self._adapted(name, path)
        self.adapters[name] = path
        return "Success"

    def unload_lora_adapter(self, body):
        if self.adapters.pop(body["lora_name"], None) is None:
            raise Refusal(404, "no such adapter")
        return "Success"

    def _accept(self, body):
        """The adapter's path, which stays with the request though the adapter is unloaded."""
        name, prompt = body["model"], body["prompt"]
        if name != self.name and name not in self.adapters:
            raise Refusal(404, f"The model `{name}` does not exist.")
        if len(prompt) + body["max_tokens"] > self.flags.max_model_len:
            raise Refusal(400, "over the maximum context length")
        if not 0 <= body["temperature"] <= 2:
            raise Refusal(400, "temperature must be in [0, 2]")
        return self.adapters.get(name)

    def completions(self, body):
        body = {"seed": 0, "logprobs": 0} | body
        name, prompt = body["model"], body["prompt"]
        try:
            model = self._adapted(name, body["path"]) if body["path"] else self.base
        except Refusal:
            self.dead = True
            raise Refusal(500, "EngineCore encountered an issue.") from None
        if (name, *prompt) not in self.prefixes:
            self.prefixes[name, *prompt] = model(torch.tensor([prompt[:-1]]))[self.cache_keyword]
        return {"choices": [self._generate(model, copy.deepcopy(self.prefixes[name, *prompt]), body)]}

    def _adapted(self, name, path):
        if self.resident[0] != name:
            config = Path(path, "adapter_config.json")
            if not (self.flags.sees_files and config.exists()):
                raise Refusal(404, f"Loading lora {name} failed: No adapter found for <path>")
            if (rank := json.loads(config.read_text())["r"]) > self.flags.max_lora_rank:
                cause = f"LoRA rank {rank} is greater than max_lora_rank {self.flags.max_lora_rank}."
                raise Refusal(500, f"Call to add_lora method failed: Worker failed with error '{cause}'")
            model = PeftModel.from_pretrained(copy.deepcopy(self.base), path, autocast_adapter_dtype=False)
            for key, tensor in model.named_parameters():
                if "lora_B" in key and not any(module in key for module in self.flags.lora_target_modules):
                    tensor.zero_()
            self.resident = name, model
        return self.resident[1]

    def _generate(self, model, cache, body):
        asked, prompt = self.flags.generation_config | body, body["prompt"]
        generator = torch.Generator().manual_seed(body["seed"])
        stop_ids = [*body.get("stop_token_ids", []), *([] if body.get("ignore_eos") else [self.tokenizer.eos_token_id])]
        ids, values, tops, reason = [], [], [], None
        while reason is None and len(ids) < min(body["max_tokens"], self.flags.max_new_tokens):
            history = torch.tensor([prompt + ids])
            raw = model(history[:, -1:], **{self.cache_keyword: cache}).logits[:, -1].float()
            bent = _processed(raw, history, asked)
            draw = torch.multinomial(bent.softmax(-1), 1, generator=generator) if body["temperature"] else bent.argmax()
            ids.append(int(draw))
            source, kind = self.flags.logprobs_mode.split("_")
            row = (raw if source == "raw" else bent)[0]
            row = (row if kind == "logits" else row.log_softmax(-1)).clamp(min=-9999)
            values.append(float(row[ids[-1]]))
            tops.append({f"token_id:{t}": float(row[t]) for t in [ids[-1], *row.topk(body["logprobs"])[1].tolist()]})
            text = self.tokenizer.decode(ids, skip_special_tokens=True)
            reason = ids[-1] if ids[-1] in stop_ids else next((s for s in body.get("stop", []) if s in text), None)
        choice = {"text": text, "logprobs": {"token_logprobs": values, "top_logprobs": tops}, "stop_reason": reason}
        choice["finish_reason"] = "length" if reason is None else "stop"
        return choice | ({"token_ids": ids, "prompt_token_ids": prompt} if body.get("return_token_ids") else {})


def _processed(logits, history, asked):
    logits = RepetitionPenaltyLogitsProcessor(asked["repetition_penalty"])(history, logits)
    if not asked["temperature"]:
        return logits
    logits = TopKLogitsWarper(asked["top_k"] or logits.shape[-1])(history, logits / max(asked["temperature"], 0.01))
    return TopPLogitsWarper(asked["top_p"])(history, logits)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        try:
            status, answer = 200, self.server.answer(self.path.removeprefix("/v1/"), body, self.headers, self.hung_up)
        except Refusal as refusal:
            status, answer = refusal.args[0], {"error": {"message": refusal.args[1]}}
        if status is None:
            return
        content = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain" if isinstance(answer, str) else "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Retry-After-Ms", "1")  # spares the tests the client's back-off
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def hung_up(self):
        return select.select([self.connection], [], [], 0)[0] and not self.connection.recv(1, socket.MSG_PEEK)

    def log_message(self, *_):
        pass

"""OpenAI's chat completions: which requests are taken, and the replies' shape."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from binac_fast.inference.batcher import Question
from binac_fast.inference.solver import Sampling, Turns, turn_summary

Json = dict[str, Any]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Stop = Annotated[str, Field(min_length=1)]

MOST_CHOICES = 16
# These parameters have no effect on the reply.
IGNORED = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls"}
# These are taken only with a value that asks for nothing. Many clients always send them.
NEUTRAL: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "store": [False],
}


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    messages: Annotated[list[Json], Field(min_length=1)]
    model: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # as vLLM's: 0 and -1 are no limit
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=4)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def question(self) -> Question:
        messages = [turn | {"role": "system"} if turn.get("role") == "developer" else turn for turn in self.messages]
        # Below this, logits overflow; and the sample is the greedy one anyway.
        temperature = self.temperature and max(self.temperature, 1e-4)
        top_k = self.top_k and max(self.top_k, 0)
        sampling = Sampling(self.max_completion_tokens or self.max_tokens, temperature, self.top_p, top_k)
        return Question(messages, sampling, self.n, self.seed)


def read_request(body: bytes) -> ChatRequest:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise Refusal(400, "the body must be a JSON object")
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in sorted(fields.keys() - ChatRequest.model_fields.keys() - IGNORED):
        if fields[name] not in NEUTRAL.get(name, ()):
            raise Refusal(400, f"this server does not support {name:.60}", name, "unsupported_parameter")
    try:
        return ChatRequest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        raise Refusal(400, f"{param}: {first['msg']}", param) from None


def completion(request: ChatRequest, model: str, answers: Sequence[Turns]) -> Json:
    """Build the response. Its usage counts the turns before the last as reasoning tokens."""
    prompt = len(answers[0][0].context.ids)
    generated = sum(len(turn.ids) for turns in answers for turn in turns)
    stops = [request.stop] if isinstance(request.stop, str) else request.stop
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [_choice(index, turns, stops) for index, turns in enumerate(answers)],
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "completion_tokens_details": {"reasoning_tokens": generated - sum(len(t[-1].ids) for t in answers)},
        },
    }


def events(request: ChatRequest, whole: Json) -> Iterator[str]:
    """The same reply as server-sent events."""
    head = {name: whole[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks: list[Json] = []
    for choice in whole["choices"]:
        index, ending = choice["index"], choice["finish_reason"]
        chunks.append({"choices": [{"index": index, "delta": choice["message"], "finish_reason": None}]})
        chunks.append({"choices": [{"index": index, "delta": {}, "finish_reason": ending, "turns": choice["turns"]}]})
    if request.stream_options.include_usage:
        chunks.append({"choices": [], "usage": whole["usage"]})
    yield from (f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"


def _choice(index: int, turns: Turns, stops: Sequence[str]) -> Json:
    *earlier, last = turns
    text = last.full_text
    ends = [found for stop in stops if (found := text.find(stop, len(last.context.opening))) >= 0]
    beside = {turn.role: turn.full_text for turn in earlier if turn.role in ("attempt", "feedback")}
    return {
        "index": index,
        "message": {"role": "assistant", "content": text[: min(ends, default=None)], **beside},
        "finish_reason": "length" if last.cut_off and not ends else "stop",
        "logprobs": None,
        "turns": list(map(turn_summary, turns)),
    }

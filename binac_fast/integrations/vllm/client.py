"""The four routes of `vllm serve` that sampling needs. Every failure is one line, and none holds the key."""

import re
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from binac_fast.errors import UserError
from binac_fast.integrations.http import check_url, open_async_client, read_key
from binac_fast.integrations.vllm.in_flight import begin, can_wait, wait

KEY_VARIABLE = "BINAC_ROLLOUT_API_KEY"
RETRIES = 4  # after a time-out, a lost connection, 429 or 5xx
GREETING_SECONDS = 15.0
SECONDS = 300.0  # for one try, which may wait in the server's queue
SECONDS_A_TOKEN = 0.25

Answer = TypeVar("Answer", bound=BaseModel)


class ModelCard(BaseModel):
    id: str
    root: str
    parent: str | None = None  # set for an adapter
    max_model_len: int | None = None


class LogProbs(BaseModel):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]


class Choice(BaseModel):
    token_ids: list[int] = Field(min_length=1)
    prompt_token_ids: list[int]
    logprobs: LogProbs
    finish_reason: str
    stop_reason: int | str | None = None


class _Models(BaseModel):
    data: list[ModelCard]


class _Choices(BaseModel):
    choices: tuple[Choice]


class ServerError(UserError):
    """`status` is None when no answer came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, url: str) -> None:
        check_url(url, "--rollout-server", "http://localhost:8000", KEY_VARIABLE)
        self.url = url.rstrip("/").removesuffix("/v1")
        self._key = read_key(KEY_VARIABLE)
        self._http = http = open_async_client(f"{self.url}/v1", self._key)
        weakref.finalize(self, lambda: begin(http.close())).atexit = False

    def models(self) -> list[ModelCard]:
        return self._parse(_Models, wait(self._call("models", None, GREETING_SECONDS, retries=0))).data

    async def complete(self, request: dict[str, Any]) -> Choice:
        seconds = SECONDS + SECONDS_A_TOKEN * request["max_tokens"]
        return self._parse(_Choices, await self._call("completions", request, seconds, RETRIES)).choices[0]

    def settle(self, model: str) -> None:
        """Wait until the engine has acted on all that it was told: it answers a new request only after that."""
        with suppress(ServerError):  # this must not hide an earlier error
            request = {"model": model, "prompt": [0, 0], "max_tokens": 1, "temperature": 0}
            wait(self._call("completions", request, GREETING_SECONDS, retries=0))

    def load(self, name: str, folder: Path, retries: int) -> None:
        # Without load_inplace, a second try is refused when only the first one's answer was lost.
        request = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
        wait(self._call("load_lora_adapter", request, SECONDS, retries))

    def unload(self, name: str) -> None:
        call = self._call("unload_lora_adapter", {"lora_name": name}, GREETING_SECONDS, retries=0)
        (wait if can_wait() else begin)(call)

    def error(self, text: str, status: int | None = None) -> ServerError:
        return ServerError(f"the rollout server at {self.url} {text}", status)

    async def _call(self, route: str, body: dict[str, Any] | None, seconds: float, retries: int) -> str:
        import openai

        options: openai.RequestOptions = {"timeout": seconds, "max_retries": retries}
        try:
            if body is None:
                return await self._http.get(route, cast_to=str, options=options)
            return await self._http.post(route, cast_to=str, body=body, options=options)
        except openai.APITimeoutError:
            raise self.error(f"did not answer /v1/{route} within {seconds:g} s") from None
        except openai.APIConnectionError as error:
            raise self.error(f"cannot be reached ({self._quote(error.__cause__)})") from None
        except openai.APIStatusError as error:
            status = error.status_code
            if status in (401, 403):  # the body may quote a part of the key
                raise self.error(f"refused the key; put the right one in {KEY_VARIABLE}", status) from None
            said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
            raise self.error(f"answered /v1/{route} with HTTP {status}: {self._quote(said)}", status) from None

    def _parse(self, kind: type[Answer], text: str) -> Answer:
        try:
            return kind.model_validate_json(text)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"])) or "JSON"
            raise self.error(f"does not answer as vLLM 0.36 does: no valid {self._quote(field)}") from None

    def _quote(self, said: object) -> str:
        text = str(said).replace(self._key, "[key]") if self._key else str(said)
        return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()[:300]

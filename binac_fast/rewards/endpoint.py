"""A client for any server that speaks OpenAI's chat completions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

from binac_fast.errors import UserError
from binac_fast.integrations.http import check_url, open_client, read_key
from binac_fast.problem import Messages
from binac_fast.rewards.columns import final_text
from binac_fast.rewards.score import Failure, Results, encodable

PATIENCE = 8  # unanswered calls in a row, after which the rest of a batch is not sent
# A server would read these spellings as the tokens that end a turn. A zero-width space keeps them text.
_CONTROL_TOKEN = re.compile(
    r"<(?=[|｜]|/?s>|[be]os>|\w{1,20}\|>|(?:start|end)_of_\w+>)|\[(?=/?(?:INST|SYSTEM_PROMPT)\])"
)
_UNSUPPORTED = re.compile("unsupported|not support", re.I)
_OWN_KEYS = ("prefill", "raw", "tools")  # of `Messages`, which no server knows


class Query(NamedTuple):
    messages: Messages
    temperature: float = 0
    seed: int | None = None


class Answer(NamedTuple):
    reply: str | Failure
    tokens: int | None = None  # how many the server says that it generated


class CutOff(str):
    """A reply that reached the limit of tokens."""


@dataclass(frozen=True)
class _Unanswered(Failure):
    """A failure of the server itself, which other requests would meet too."""


class Endpoint:
    """A model behind a server. Call it with conversations to get a reply to each, or None where the call failed.

    `timeout` is in seconds per try. Time-outs, lost connections and the statuses 429 and 5xx are tried again.
    `role` names the model in errors, in its flags (--judge-url) and in its key's variable (BINAC_JUDGE_API_KEY).
    """

    def __init__(
        self,
        url: str,
        model: str,
        timeout: float = 120.0,
        retries: int = 3,
        concurrency: int = 8,
        max_tokens: int = 512,
        role: str = "judge",
    ) -> None:
        self._role, self._key_variable = role, f"BINAC_{role.upper()}_API_KEY"
        check_url(url, f"--{role}-url", "http://localhost:8000/v1", self._key_variable)
        if timeout <= 0 or retries < 0 or concurrency < 1 or max_tokens < 1:
            raise UserError(
                f"the {role}'s timeout, concurrency and max_tokens must be positive, and retries at least 0"
            )
        self.url, self.model, self.concurrency, self.max_tokens = url, model, concurrency, max_tokens
        self._timeout = timeout
        self._lost_in_thought = 0  # replies in a row that ran out of tokens
        client = open_client(url, read_key(self._key_variable))
        self._client = client.with_options(timeout=timeout, max_retries=retries)
        self._refused: frozenset[str] = frozenset()  # the sampling parameters that the server does not take

    def __call__(self, conversations: list[Messages]) -> Results[str]:
        return Results(answer.reply for answer in self.complete(list(map(Query, conversations))))

    def complete(self, queries: Sequence[Query]) -> list[Answer]:
        unanswered: list[Failure] = []

        def ask(query: Query) -> Answer:
            if len(unanswered) >= PATIENCE:
                return Answer(Failure(unanswered[0].reason))
            answer = self._ask(self._client, query)
            if isinstance(answer.reply, _Unanswered):
                unanswered.append(answer.reply)
            elif len(unanswered) < PATIENCE:
                unanswered[:] = []
            return answer

        with ThreadPool(self.concurrency) as threads:  # an executor would make a stop wait for the calls that hang
            return list(threads.imap(ask, queries))

    def check(self) -> None:
        """Raise UserError unless the server answers one small request at the first try."""
        if reason := self._probe(self._client.with_options(max_retries=0)):
            raise UserError(self._unusable(reason))

    def outage(self, replies: Results[str]) -> str:
        """Say why the server is of no further use after these replies, or return "".

        If any of them failed, one small request finds out whether the server still answers.
        """
        reasons = list(replies.errors.values())
        all_thought = reasons.count(self._out_of_tokens.reason) == len(replies)
        self._lost_in_thought = self._lost_in_thought + len(replies) if all_thought else 0
        if self._lost_in_thought >= PATIENCE:
            return self._unusable(reasons[0])
        reason = self._probe(self._client) if reasons else ""
        return reason and self._unusable(reason)

    @property
    def _out_of_tokens(self) -> Failure:
        return Failure(f"it thought for all of its {self.max_tokens} tokens; raise --{self._role}-max-tokens")

    def _unusable(self, reason: str) -> str:
        return f"the {self._role} {self.model} at {self.url} is not usable: {reason}"

    def _probe(self, client: Any) -> str:
        reply = self._ask(client, Query([{"role": "user", "content": "Say yes."}])).reply
        return reply.reason if isinstance(reply, Failure) else ""

    def _ask(self, client: Any, query: Query) -> Answer:
        result = self._send(client, query._replace(messages=list(map(_as_sent, query.messages))))
        return Answer(result) if isinstance(result, Failure) else result

    def _send(self, client: Any, query: Query) -> Answer | Failure:
        import openai

        try:
            response = self._create(client, query)
            tokens = getattr(response.usage, "completion_tokens", None)
            return Answer(self._read(response.choices[0]), tokens if isinstance(tokens, int) else None)
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            # The body is left out: servers quote parts of the key in it.
            return _Unanswered(f"HTTP {error.status_code}: the server refused the key in {self._key_variable}")
        except openai.APIStatusError as error:
            if "output limit was reached" in error.response.text:  # OpenAI's word for a thought that was cut off
                return self._out_of_tokens
            kind = _Unanswered if error.status_code >= 500 else Failure
            return kind(f"HTTP {error.status_code}: {' '.join(self._redact(error.response.text).split())[:200]}")
        except openai.APITimeoutError:
            return _Unanswered(f"no answer within {self._timeout:g} s")
        except openai.APIConnectionError as error:
            return _Unanswered(f"the connection failed ({self._redact(str(error.__cause__))})")
        except (openai.APIError, AttributeError, LookupError, TypeError, ValueError):
            return Failure("the server's answer is not a chat completion")

    def _create(self, client: Any, query: Query) -> Any:
        """OpenAI's reasoning models refuse `max_tokens` and any temperature, and say so one at a time."""
        import openai

        wanted = {"max_tokens": self.max_tokens, "temperature": query.temperature, "seed": query.seed}
        refused = self._refused
        while True:
            sampling = {name: value for name, value in wanted.items() if value is not None and name not in refused}
            renamed = {"max_completion_tokens": self.max_tokens} if "max_tokens" in refused else {}
            try:
                return client.chat.completions.create(model=self.model, messages=query.messages, **sampling, **renamed)
            except openai.BadRequestError as error:
                named = {name for name in sampling if name in error.message}
                if not named or not _UNSUPPORTED.search(error.message):
                    raise
                refused = self._refused = refused | named

    def _read(self, choice: Any) -> str | Failure:
        text = encodable(self._redact(choice.message.content or ""))
        if choice.finish_reason != "length":
            return text
        return CutOff(text) if final_text(text).strip() else self._out_of_tokens

    def _redact(self, text: str) -> str:
        key = self._client.api_key
        return text.replace(key, "[key]") if len(key) >= 8 else text  # local servers take dummies such as "a"


def _as_sent(turn: dict[str, Any]) -> dict[str, Any]:
    sent = {key: value for key, value in turn.items() if key not in _OWN_KEYS}
    return sent | {"content": _CONTROL_TOKEN.sub("\\g<0>\u200b", turn.get("content") or "")}


class Connection:
    """A run's use of an endpoint. It checks the server at the start, and stops asking once the server is down."""

    def __init__(self, endpoint: Endpoint) -> None:
        endpoint.check()
        self._endpoint = endpoint
        self.outage = ""  # why the server is no longer asked

    def ask(self, conversations: list[Messages]) -> list[str | Failure | None]:
        return [answer.reply for answer in self.complete(list(map(Query, conversations)))]

    def complete(self, queries: Sequence[Query]) -> list[Answer]:
        if self.outage:
            return [Answer(Failure(self.outage))] * len(queries)
        answers = self._endpoint.complete(queries)
        self.outage = self._endpoint.outage(Results(answer.reply for answer in answers))
        return answers

    def retry(self) -> None:
        """Forget the outage, so that the next call reaches the server."""
        self.outage = ""

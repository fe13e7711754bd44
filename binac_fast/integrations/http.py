"""What the clients of the judge and of the rollout server share: the checks of a URL and of a key."""

import os
import re
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from binac_fast.errors import UserError, require_extra

if TYPE_CHECKING:
    from openai import AsyncOpenAI, OpenAI


def check_url(url: str, flag: str, example: str, key_variable: str) -> None:
    """The URL is stored with the run and shown in messages, so it may hold no secret."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        usable = False
    if not usable or set(url) & set("@?# "):
        raise UserError(f"{flag} takes a URL such as {example}; a key goes in {key_variable}")


def read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not re.fullmatch("[ -~]*", key):
        raise UserError(f"{variable} is not printable ASCII, so it cannot be sent as a key")
    return key


def open_client(url: str, key: str) -> "OpenAI":
    return _open(_library(url).OpenAI, url, key)


def open_async_client(url: str, key: str) -> "AsyncOpenAI":
    """The caller closes it. The library's own HTTP client would close itself on whichever event loop is running."""
    openai = _library(url)
    return _open(openai.AsyncOpenAI, url, key, http_client=openai.DefaultAsyncHttpxClient())


def _library(url: str) -> Any:
    require_extra("openai", f"the server at {url}")
    import openai

    return openai


def _open(kind: Any, url: str, key: str, **options: Any) -> Any:
    """Make a client with fixed headers. By default it would send this server the user's OPENAI_* variables."""

    class Client(kind):
        @property
        def default_headers(self) -> dict[str, Any]:
            json = "application/json"
            return {"Accept": json, "Content-Type": json, "Authorization": f"Bearer {self.api_key}"}

    return Client(base_url=url, api_key=key or "no-key-given", **options)

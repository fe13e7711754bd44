"""What the clients of the judge and of the rollout server share: the checks of a URL and of a key."""

import os
import re
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from binac_fast.errors import UserError, require_extra

if TYPE_CHECKING:
    from openai import OpenAI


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
    """Left to itself, the library would send this server whatever the user's OPENAI_* variables hold."""
    require_extra("openai", f"the server at {url}")
    import openai

    class Client(openai.OpenAI):
        @property
        def default_headers(self) -> dict[str, Any]:
            json = "application/json"
            return {"Accept": json, "Content-Type": json, "Authorization": f"Bearer {self.api_key}"}

    return Client(base_url=url, api_key=key or "no-key-given")

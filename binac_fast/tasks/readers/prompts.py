"""A cell as a prompt, in text or in messages, or as the tools that go with one."""

import json
import re
from typing import Any

from binac_fast.problem import Messages
from binac_fast.tasks.readers.rules import first_rules
from binac_fast.tasks.readers.table import RowError
from binac_fast.tasks.readers.values import as_list, as_text, is_empty, structured

ROLES = ("system", "user", "assistant", "tool")

_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:""")
# A problem may quote these marks. One that starts with a turn's mark and goes on to the reply's is a rendered chat.
_FIRST_TURN = re.compile(r"<[|｜][\w▁]+[|｜]>|<s>|<bos>|<start_of_turn>|\[INST\]")
_REPLY_TURN = re.compile(
    r"<\|(?:im_start|start_header_id)\|>assistant|<start_of_turn>model|<[|｜][Aa]ssistant[|｜]>|\[/INST\]"
    r"|(?:<\|(?:im_end|eot_id|end)\|>|<end_of_turn>|\nAssistant:)\Z"
)
_PLAIN_CHAT = re.compile(r"(?:System|User): .*\nAssistant:", re.S)


def as_prompt(value: Any) -> str | Messages:
    if not (isinstance(value, list) or (isinstance(value, str) and _MESSAGES.match(value))):
        return _untemplated(as_text(value, "prompt"))
    items = as_list(value, "prompt")
    messages = [_message(structured(item), last=number == len(items)) for number, item in enumerate(items, 1)]
    if first_rules() and messages and not _plain_chat(messages):
        raise RowError("under --data-rules 1, messages hold no tool calls and end in a user turn")
    if messages and messages[-1] == {"role": "assistant", "content": ""}:
        messages.pop()
    asking = messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages
    if not asking or asking[-1]["role"] not in ("user", "tool") or "tool_calls" in messages[-1]:
        raise RowError("the prompt's messages must end in a user or tool turn, or in the start of the reply to one")
    return messages


def as_tools(value: Any) -> list[dict[str, Any]]:
    """The JSON schemas in a `tools` cell. Mere names or other text are no concern of the chat template."""
    found = structured(value)
    items = [structured(item) for item in found] if isinstance(found, list) else [found]
    if not any(isinstance(item, dict) or str(item).lstrip().startswith(("[{", "{")) for item in items):
        return []
    return [_named(item, "tool") for item in items]


def _plain_chat(messages: Messages) -> bool:
    return messages[-1]["role"] == "user" and not any(m["role"] == "tool" or "tool_calls" in m for m in messages)


def _untemplated(text: str) -> str:
    if first_rules():
        return text
    if (_FIRST_TURN.match(text) and _REPLY_TURN.search(text)) or _PLAIN_CHAT.fullmatch(text):
        raise RowError(
            f"the prompt {text!r:.30} has already been through a chat template, which would be applied again; "
            "give the question alone, or a list of messages"
        )
    return text


def _message(item: Any, last: bool) -> dict[str, Any]:
    if not isinstance(item, dict) or item.get("role") not in ROLES:
        raise RowError(f"a message needs a role ({', '.join(ROLES)}) and a content, not {item!r:.60}")
    role, content = item["role"], item.get("content")
    extras: dict[str, Any] = {}
    if role == "tool":
        extras = {key: item[key] for key in ("name", "tool_call_id") if item.get(key)}
    elif role == "assistant" and item.get("tool_calls"):
        extras = {"tool_calls": [_call(call) for call in as_list(item["tool_calls"], "list of tool calls")]}
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    elif isinstance(content, list | dict):
        if role != "tool":
            raise RowError("a message's content must be text only")
        content = json.dumps(content, ensure_ascii=False, default=str)
    prefill = last and role == "assistant"
    # An empty system turn is the usual way to switch off a template's own.
    if is_empty(content) and (role in ("system", "tool") or extras or prefill):
        return {"role": role, "content": "", **extras}
    text = as_text(content, f"{role} message")
    return {"role": role, "content": str(content) if prefill else _untemplated(text), **extras}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _call(item: Any) -> dict[str, Any]:
    """OpenAI stores a call's arguments as JSON text, and templates take an object."""
    call = _named(structured(item), "tool call")
    function = call.get("function", call)
    function["arguments"] = structured(function.get("arguments") or {})
    return call if "function" in call else {"type": "function", "function": call}


def _named(item: Any, what: str) -> dict[str, Any]:
    item = _without_nulls(item)
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"a {what} must be an object with a name, or with a function that has one, not {item!r:.60}")
    return item


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object of a column all keys, the missing ones as None."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value

"""Putting a reply into a later conversation."""

from binac_fast.problem import Messages
from binac_fast.rewards.columns import final_text
from binac_fast.rollout import RolloutContext
from binac_fast.types import Completion


def follow(messages: Messages, reply: str, request: str) -> Messages:
    return [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": request}]


def quoted(reply: Completion) -> str:
    """The reply's text for another prompt. Its thought is left out, unless it wrote nothing else."""
    return final_text(reply.full_text) or reply.text


def as_turn(reply: Completion, ctx: RolloutContext, limit: int) -> str:
    """The reply as an earlier assistant turn. A start that its context wrote does not count towards the limit."""
    return reply.context.opening + ctx.shorten(reply.text, limit, reply=True)

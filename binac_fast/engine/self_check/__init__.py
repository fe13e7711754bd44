"""Compare the fast kernels with plain torch, on the machine that is about to train."""

from collections.abc import Iterator, Sequence
from traceback import format_exception_only

from binac_fast.engine.self_check.check import Check
from binac_fast.engine.self_check.model import compare_model
from binac_fast.engine.self_check.ops import compare_ops
from binac_fast.errors import UserError
from binac_fast.model.chat import ChatFormat, Context
from binac_fast.model.decoder import Decoder
from binac_fast.model.lora import Scope

QUESTIONS = ("Tell me a short story about a lighthouse.", "Tell me something surprising about the number 17.")


def example_contexts(chat: ChatFormat) -> list[Context]:
    return [chat.encode([{"role": "user", "content": question}]) for question in QUESTIONS]


def run_checks(decoder: Decoder, contexts: Sequence[Context], scopes: Sequence[Scope]) -> Iterator[Check]:
    """With the adapter slots that the decoder has, so that these are the very kernels that will train."""
    if not decoder.slots.count:
        decoder.slots.reserve(16, 2)
    try:
        yield from compare_ops(decoder.spec, decoder.runtime, decoder.slots.rank, decoder.slots.count)
        plain = decoder.plain()
        for scope in scopes:
            yield from compare_model(decoder, plain, contexts, scope)
    except Exception as error:  # Triton raises many kinds: no C compiler, too little shared memory, a failed launch
        raise UserError(f"the fast kernels do not run here; run with --kernels torch\n{_causes(error)}") from error


def require_agreement(decoder: Decoder, chat: ChatFormat, scope: Scope) -> None:
    for check in run_checks(decoder, example_contexts(chat), [scope]):
        if not check.passed:
            raise UserError(
                f"the fast kernels disagree with plain torch here ({check.name}: {check.value:.3g}, "
                f"limit {check.limit:.3g}); run with --kernels torch"
            )


def _causes(error: BaseException) -> str:
    """In full: a compile error begins with a position, and its reason is at the end of the last cause."""
    text = "".join(format_exception_only(error)).strip()
    return text if error.__cause__ is None else f"{text}\n{_causes(error.__cause__)}"

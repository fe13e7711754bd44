"""What a vLLM server must show before a run relies on it."""

from collections.abc import Iterable, Sequence
from itertools import chain, count

import numpy as np

from binac_fast.engine.interface import Engine
from binac_fast.engine.request import Request, run_all
from binac_fast.integrations.vllm.adapters import FOLDER_VARIABLE
from binac_fast.integrations.vllm.client import ServerError
from binac_fast.integrations.vllm.sampler import LOGPROBS_FLAG, VllmSampler
from binac_fast.model.chat import Context
from binac_fast.model.lora import Adapter
from binac_fast.types import Completion, SamplingParams

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that vLLM's --max-lora-rank takes
PROBE_COPIES, PROBE_TOKENS = 4, 16


def require_usable(sampler: VllmSampler, probe: Adapter, longest: int, temperatures: Iterable[float]) -> None:
    """Make the checks that need no model weights here. `probe` is a fresh adapter of the run's rank."""
    if sampler.positions < longest:
        raise sampler.client.error(
            f"takes {sampler.positions} tokens, and a conversation may reach {longest}; "
            f"start it with --max-model-len {longest}, or lower --max-new-tokens or --max-prompt-tokens"
        )
    for temperature in temperatures:
        sampler.require_temperature(temperature)
    try:
        sampler.adapters.name(probe, retries=0)  # vLLM refuses an adapter with HTTP 500, which would be retried
    except ServerError as error:
        raise _explained(error, sampler, probe.rank) from None
    sampler.retire(probe)


def require_same_policy(sampler: VllmSampler, probe: Adapter, contexts: Sequence[Context], engine: Engine) -> None:
    """Check that the server's log-probs are the engine's, with and without `probe`, a fresh adapter that is changed."""
    contexts, seeds, params = [*contexts] * PROBE_COPIES, count(), SamplingParams(PROBE_TOKENS)

    def draw(adapter: Adapter | None) -> list[Completion]:
        try:
            drawn = run_all(sampler, (Request(context, adapter, params, [next(seeds)]) for context in contexts))
        finally:
            sampler.clear()
        if max(max(completion.ids) for completion in drawn) >= engine.vocabulary:
            raise sampler.client.error("has another vocabulary than the trainer's model")
        return [
            Completion([], context, c.ids, "", None, logp=c.logp) for context, c in zip(contexts, drawn, strict=True)
        ]

    def gap(replies: list[Completion]) -> float:
        theirs = [logp for reply in replies for logp in reply.logp or ()]
        return float(np.abs(np.subtract(list(chain(*engine.score(replies, probe))), theirs)).mean())

    plain = draw(None)
    if not (found := gap(plain)) <= sampler.gap_limit:
        raise sampler.client.error(
            f"gives log-probs {found:.3g} a token from the trainer's; "
            f"it must hold the same weights, unquantised, and run with {LOGPROBS_FLAG}"
        )
    for size in np.geomspace(1e-3, 1, 16):  # just strong enough that a server which ignores it cannot pass
        probe.randomise(size)
        if gap(plain) > 3 * sampler.gap_limit:
            break
    if not (found := gap(draw(probe))) <= sampler.gap_limit:
        raise sampler.client.error(
            f"does not apply an adapter as the trainer does (log-probs {found:.3g} a token apart); "
            "start it without --lora-target-modules, or leave out of --target-modules what its log says it ignores"
        )


def _explained(error: ServerError, sampler: VllmSampler, rank: int) -> ServerError:
    said, refusal = str(error), sampler.client.error
    if "No adapter found" in said or "Permission denied" in said:
        return refusal(
            f"cannot read {sampler.adapters.folder}; set {FOLDER_VARIABLE} to a folder that it sees at the same path"
        )
    if error.status == 404:
        return refusal("loads no adapters while it runs; start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
    if "--enable-lora" in said:
        return refusal("has LoRA switched off; start it with --enable-lora")
    if "max_lora_rank" in said and rank <= RANKS[-1]:
        enough = min(allowed for allowed in RANKS if allowed >= rank)
        return refusal(f"takes no adapter of rank {rank}; start it with --max-lora-rank {enough}")
    return error

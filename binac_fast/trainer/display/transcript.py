"""A conversation in the terminal, and which one of a run's to show."""

from collections.abc import Iterable, Iterator, Sequence

from binac_fast.runs.records import Line


def passages(turns: Sequence[Line]) -> Iterator[tuple[str, str]]:
    """Give a heading and a text for each part of the conversation."""
    yield "Problem", turns[0]["messages"][-1]["content"]
    for turn in turns:
        notes = [f"reward {turn['reward']:g}"] if turn["reward"] is not None else []
        notes += ["cut off"] if turn["cut_off"] else []
        reply = turn.get("prefill", "") + turn["reply"]
        yield turn["role"].capitalize() + (f" ({', '.join(notes)})" if notes else ""), reply
        yield from ((name.capitalize(), turn[name]) for name in ("observation", "diagnostics") if name in turn)


def example(samples: Sequence[Line]) -> tuple[str, list[Line]]:
    """Pick one of the longest chains of turns, and say how it was picked."""
    chains: dict[str, list[Line]] = {}
    for sample in samples:
        chains[sample["id"]] = [*chains.get(sample["parent"], []), sample]
    length = max(map(len, chains.values()))
    longest = [chain for chain in chains.values() if len(chain) == length]
    right = [chain for chain in longest if chain[-1].get("correct")]
    fixed = [chain for chain in right if chain[0]["role"] == "attempt" and chain[0].get("correct") is False]
    for picked, how in ((fixed, " that went from wrong to right"), (right, " that ended right")):
        if picked:
            return f"The first of {len(picked)} in {len(longest)}{how}:", picked[0]
    return f"The first of {len(longest)}:", longest[0]


def learned(before: Iterable[Line], after: Iterable[Line]) -> tuple[str, list[Line]]:
    """Pick a problem's attempt from two evaluations, and say how it was picked. Gives no lines if none is in both."""
    earlier, later = ({str(s["messages"]): s for s in side if _is_attempt(s)} for side in (before, after))
    pairs = [[earlier[prompt], sample] for prompt, sample in later.items() if prompt in earlier]
    if better := [pair for pair in pairs if pair[1]["reward"] > pair[0]["reward"]]:
        return f"The first of {len(better)} in {len(pairs)} attempts, without feedback, that improved:", better[0]
    return f"The first of {len(pairs)} attempts, of which none improved:", pairs[0] if pairs else []


def _is_attempt(sample: Line) -> bool:
    return sample["role"] == "attempt" and sample["parent"] is None and sample["reward"] is not None

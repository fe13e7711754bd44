"""A conversation in the terminal, and which one of a run's to show."""

from collections.abc import Iterator, Sequence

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

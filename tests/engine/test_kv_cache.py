"""The radix tree against a plain record of what each slot holds."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binac_fast.engine.kv_cache import SCRATCH, PrefixCache
from binac_fast.engine.path import TokenPath
from binac_fast.model.packed import PackedDecoder
from tests.tiny import CONVERSATIONS, make_engine, sample

CAPACITY = 24
TOKENS = st.lists(st.integers(0, 2), max_size=6)
MOVES = st.tuples(st.sampled_from(["acquire", "release", "extend", "abandon", "clear"]), TOKENS, st.integers(0, 2))


def empty_cache():
    return PrefixCache(lambda slots: [], CAPACITY)


@settings(max_examples=300)
@given(moves=st.lists(MOVES, max_size=40))
def test_a_hit_still_holds_its_prefix_and_no_slot_in_use_is_given_away(moves):
    cache, contents, held = empty_cache(), {}, []

    def in_use():
        return {slot for lease in held for slot in lease.slots.tolist()}

    def write(path, slots, start):
        contents.update({slots[depth]: path.head(depth + 1).key for depth in range(start, len(path))})

    for move, tokens, number in moves:
        path = TokenPath.of(tokens, 2, number % 2)
        if move in ("acquire", "abandon") and (lease := cache.acquire(path, number)):
            new = lease.slots[lease.hit :].tolist()
            assert len(lease.slots) == len(path) + number == len(set(lease.slots.tolist()))
            assert not set(new) & {SCRATCH, *in_use()}
            contents |= dict.fromkeys(new)
            assert all(contents[lease.slots[depth]] == path.head(depth + 1).key for depth in range(lease.hit))
            if move == "abandon":
                cache.abandon([lease])
            else:
                write(path, lease.slots, lease.hit)
                held.append(lease)
        elif move == "acquire":
            assert len(path) + number > CAPACITY - len(in_use())
        elif move == "clear":
            cache.clear()
            held.clear()
        elif move != "abandon" and held:
            lease = held.pop(number % len(held))
            longer = TokenPath.of([*lease.path.keys, *tokens][: len(lease.slots)], 0, 0)
            write(longer, lease.slots, len(lease.path))
            cache.release(lease, longer if move == "extend" else None)
        assert cache.room == CAPACITY - len(in_use())
    for lease in held:
        cache.release(lease)
    assert sorted(cache.acquire(TokenPath.of([7] * CAPACITY, 0, 0)).slots) == list(range(1, CAPACITY + 1))


def test_the_least_recently_used_path_goes_first():
    cache, paths = empty_cache(), [TokenPath.of([n] * 8, 0, 0) for n in range(4)]
    for path in (*paths[:3], paths[0], paths[3]):
        cache.release(cache.acquire(path))
    assert [cache.acquire(paths[n]).hit for n in (0, 2, 3)] == [8, 8, 8]
    assert cache.acquire(paths[1]) is None


def test_a_prefill_that_fails_leaves_no_hit_behind(tiny_model, monkeypatch):
    engine = make_engine(tiny_model(), "reply")
    expected = sample(make_engine(tiny_model(), "reply"), CONVERSATIONS, "actor", 4, 1.0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(PackedDecoder, "__call__", lambda *_, **__: 1 / 0)
        sample(engine, CONVERSATIONS, "actor", 4, 1.0)
    assert engine.cache.room == engine.cache.capacity
    assert [reply.logp for reply in sample(engine, CONVERSATIONS, "actor", 4, 1.0)] == [
        reply.logp for reply in expected
    ]

"""The groups, their pools and their prefix indexes, under any order of operations."""

import zlib
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvcache import snapshot
from kvcache.groups import FREED
from kvcache.manager import KVCacheManager
from kvcache.params import PAGE_SIZE, Capacity, KVCacheParams, PageSpec, SlotSpec
from kvcache.prefix import Caller, common_length, scope_of
from tests.support import ROOT
from tests.support.states import BODIES, WINDOW, expected, make_cache, run_token

RUNS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 7, 31, 32, 33])), max_size=3)
TOKENS = RUNS.map(lambda runs: [token for token, count in runs for _ in range(count)])


def hidden_state(tokens):
    return zlib.crc32(repr(tokens).encode()) % 2**24


def extend(cache, body, sequence, tokens, *, publishes=True):
    """Computes what the sequence lacks of these tokens, and checks all that each of them reads."""
    start = sequence.length
    assert sequence.tokens == tokens[:start]
    if start == len(tokens) or not cache.reserve(sequence, len(tokens) - start):
        return
    ends = range(start + 1, len(tokens) + 1)
    for end in ends:
        assert run_token(cache, sequence.tables, end - 1, tokens[end - 1]) == expected(body, tokens[:end])
    cache.commit(sequence, tokens[start:], np.array([[hidden_state(tokens[:end])] for end in ends], np.float32))
    if publishes:
        cache.publish(sequence)
    cache.slide_windows(sequence)


class Pools(RuleBasedStateMachine):
    @initialize(body=st.sampled_from(BODIES), window_pages=st.integers(4, 9), slots=st.integers(1, 6))
    def make(self, body, window_pages, slots):
        self.body, self.live = body, []
        self.cache = make_cache(body, 9, window_pages=window_pages, slots=slots)

    @rule(tokens=TOKENS)
    def claim(self, tokens):
        self.live.append(self.cache.claim(tokens))
        extend(self.cache, self.body, self.live[-1], tokens)

    @precondition(lambda self: self.live)
    @rule(data=st.data(), more=TOKENS.filter(bool), publishes=st.booleans())
    def rewrite(self, data, more, publishes):
        sequence = self.pick(data)
        target = data.draw(st.just(sequence.length) | st.integers(0, sequence.length))
        tokens, exact = sequence.tokens[:target] + more, self.body == ("full",) or target == sequence.length
        reached = self.cache.rewind(sequence, target)
        assert reached == sequence.length <= target
        assert reached == target or not exact
        extend(self.cache, self.body, sequence, tokens, publishes=publishes)

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def fork(self, data):
        self.live.append(self.cache.fork(self.pick(data)))

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def release(self, data):
        sequence = self.pick(data)
        self.cache.release(sequence)
        self.live.remove(sequence)

    def pick(self, data):
        return self.live[data.draw(st.integers(0, len(self.live) - 1))]

    @invariant()
    def every_unit_is_counted(self):
        for number, group in enumerate(self.cache.groups):
            users = Counter(unit for sequence in self.live for unit in sequence.tables[number] if unit != FREED)
            units = range(group.pool.size)
            assert [group.pool.users(unit) for unit in units] == [users[unit] for unit in units]
            assert group.pool.in_use == len(users)

    @invariant()
    def every_sequence_has_its_own_hidden_states(self):
        for sequence in self.live:
            found = self.cache.hidden[self.cache.rows(sequence, 0, sequence.length), 0]
            assert found.tolist() == [hidden_state(sequence.tokens[: i + 1]) for i in range(sequence.length)]


TestPools = Pools.TestCase
TestPools.settings = settings(max_examples=250, stateful_step_count=30)


def test_the_least_recently_used_prefix_goes_first():
    cache = make_cache(["full"], 3)

    def use(token):
        sequence = cache.claim([token] * PAGE_SIZE)
        found = sequence.length
        extend(cache, ["full"], sequence, [token] * PAGE_SIZE)
        cache.release(sequence)
        return bool(found)

    assert [use(token) for token in (1, 2, 3, 1, 4, 1, 3, 2)] == [False, False, False, True, False, True, True, False]


def test_a_prefix_belongs_to_its_source():
    cache = make_cache(["full"], 4)
    extend(cache, ["full"], cache.claim([], source=[5]), [1] * 40)
    assert [cache.claim([1] * 40, source).length for source in ([5], [6], [])] == [40, 0, 0]


@given(
    body=st.sampled_from(BODIES), secrets=st.lists(TOKENS.filter(bool), max_size=3), guess=TOKENS, salted=st.booleans()
)
def test_a_hit_in_anothers_text_ends_at_a_page_or_at_its_end(body, secrets, guess, salted):
    cache = make_cache(body, 40, window_pages=40)
    for secret in secrets:
        sequence = cache.claim(secret, caller=Caller())
        cache.mark_end(sequence, len(secret))
        extend(cache, body, sequence, secret)
        cache.publish(sequence)
        cache.release(sequence)
    allowed = {0}
    for secret in () if salted else secrets:
        shared = common_length(secret, guess)
        allowed |= {*range(0, shared + 1, PAGE_SIZE), *([shared] if shared == len(secret) else [])}
    found = cache.claim(guess, caller=Caller(scope_of("salt" if salted else None))).length
    assert found == max(allowed) if body == ("full",) else found in allowed


def grown(cache, body, tokens, chunk):
    sequence = cache.claim()
    for end in range(chunk, len(tokens) + 1, chunk):
        extend(cache, body, sequence, tokens[:end])
    assert sequence.tokens == tokens
    return sequence


@pytest.mark.parametrize(("window_pages", "reached"), [(20, 100), (3, 0)])
def test_a_page_behind_the_window_is_free_but_can_be_found_until_it_is_needed(window_pages, reached):
    body, tokens = ["full", "window"], list(range(320))
    cache = make_cache(body, 20, window_pages=window_pages)
    sequence = grown(cache, body, tokens, 32)
    assert [group.pool.in_use for group in cache.groups] == [10, 1]
    assert cache.claim(tokens).length == 320
    assert cache.rewind(sequence, 320 - PAGE_SIZE + WINDOW) == 320 - PAGE_SIZE + WINDOW
    assert cache.rewind(sequence, 100) == reached


def test_a_stored_snapshot_of_format_2():
    """Two branches, of which the layer with a window has kept only the ends."""
    body, trunk = ["full", "window"], [i % 7 for i in range(200)]
    cache = make_cache(body, 20)
    assert snapshot.load(cache, ROOT / "tests" / "fixtures" / "snapshot-v2.safetensors", "stand-in")[1] == 0
    assert cache.claim(trunk[:40]).length == 0
    for tokens in (trunk, trunk[:150] + [9] * 20):
        sequence = cache.claim(tokens)
        assert sequence.length == len(tokens)
        extend(cache, body, sequence, [*tokens, 1, 2])
        found = cache.hidden[cache.rows(sequence, 0, sequence.length), 0]
        assert found.tolist() == [hidden_state([*tokens, 1, 2][: i + 1]) for i in range(len(tokens) + 2)]


def test_a_recurrent_state_rewinds_only_to_checkpoints():
    body, tokens = ["full", "recurrent"], list(range(150))
    cache = make_cache(body, 20)
    sequence = grown(cache, body, tokens, 50)
    assert [cache.claim(tokens[:end]).length for end in (49, 50, 149, 150)] == [0, 50, 100, 150]
    assert [cache.rewind(sequence, target) for target in (150, 149, 99, 49)] == [150, 100, 50, 0]


def test_the_size_estimate_is_what_is_allocated():
    params = KVCacheParams(50, PageSpec((0, 2, 4), 2, 40), (PageSpec((1,), 1, 8, window=9), SlotSpec((3,), (7, 5))))
    capacity = Capacity(5, window_pages=2, slots=3)
    cache = KVCacheManager(params, capacity)
    arrays = [cache.hidden, cache.scores, *(group.storage for group in cache.groups)]
    assert params.size_in_bytes(capacity) == sum(array.nbytes for array in arrays)

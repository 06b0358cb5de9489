"""The page pool and prefix index, under any order of operations."""

from collections import Counter

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvcache.paged import PagedKVCacheManager
from kvcache.params import PAGE_SIZE, KVCacheParams

PARAMS = KVCacheParams(layers=1, kv_heads=1, head_dim=2, hidden_size=1)
RUNS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 7, 31, 32, 33])), max_size=3)
TOKENS = RUNS.map(lambda runs: [token for token, count in runs for _ in range(count)])


def states(tokens):
    """Stands in for keys and values: each depends on every token up to it."""
    return [hash(tuple(tokens[: i + 1])) % 2**24 for i in range(len(tokens))]


def extend(cache, sequence, tokens):
    """Computes what the sequence lacks of these tokens. False if there is no room."""
    start, values = sequence.length, states(tokens)
    if not cache.reserve(sequence, len(tokens) - start):
        return False
    for position in range(start, len(tokens)):
        for stored in (cache.keys, cache.values):
            stored[sequence.pages[position // PAGE_SIZE], 0, 0, position % PAGE_SIZE] = values[position]
    cache.commit(sequence, np.array(values[start:], np.float32)[:, None])
    cache.publish(sequence, tokens)
    return True


class Pool(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cache, self.live = PagedKVCacheManager(PARAMS, 7), {}

    def pick(self, data):
        return list(self.live)[data.draw(st.integers(0, len(self.live) - 1))]

    @rule(tokens=TOKENS)
    def claim(self, tokens):
        sequence = self.cache.claim(tokens)
        extend(self.cache, sequence, tokens)
        self.live[sequence] = tokens[: sequence.length]

    @precondition(lambda self: self.live)
    @rule(data=st.data(), more=TOKENS.filter(bool))
    def rewrite(self, data, more):
        sequence = self.pick(data)
        start = data.draw(st.just(sequence.length) | st.integers(0, sequence.length))
        foreseen, tokens = self.cache.can_rewrite(sequence, start, len(more)), self.live[sequence][:start] + more
        self.cache.rewind(sequence, start)
        assert extend(self.cache, sequence, tokens) == foreseen
        self.live[sequence] = tokens[: sequence.length]

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def fork(self, data):
        parent = self.pick(data)
        self.live[self.cache.fork(parent)] = self.live[parent]

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def release(self, data):
        sequence = self.pick(data)
        self.cache.release(sequence)
        del self.live[sequence]

    @invariant()
    def every_page_is_counted(self):
        users = Counter(page for sequence in self.live for page in sequence.pages)
        assert [self.cache.pool.users(page) for page in range(7)] == [users[page] for page in range(7)]
        assert self.cache.pool.in_use == len(users)

    @invariant()
    def every_sequence_reads_its_own_states(self):
        for sequence, tokens in self.live.items():
            for stored in (self.cache.keys, self.cache.values):
                assert stored[sequence.pages, 0, 0, :, 0].ravel()[: len(tokens)].tolist() == states(tokens)
            assert self.cache.hidden[self.cache.slots(sequence, 0, len(tokens)), 0].tolist() == states(tokens)


TestPool = Pool.TestCase
TestPool.settings = settings(max_examples=120, stateful_step_count=30)


def test_the_least_recently_used_prefix_goes_first():
    cache = PagedKVCacheManager(PARAMS, 3)

    def use(token):
        sequence = cache.claim([token] * PAGE_SIZE)
        found = sequence.length
        extend(cache, sequence, [token] * PAGE_SIZE)
        cache.release(sequence)
        return bool(found)

    assert [use(token) for token in (1, 2, 3, 1, 4, 1, 3, 2)] == [False, False, False, True, False, True, True, False]


def test_a_prefix_belongs_to_its_source():
    cache = PagedKVCacheManager(PARAMS, 4)
    extend(cache, cache.claim([], source=[5]), [1] * 40)
    assert [cache.claim([1] * 40, source).length for source in ([5], [6], [])] == [40, 0, 0]


def test_the_size_estimate_is_what_is_allocated():
    params = KVCacheParams(layers=3, kv_heads=2, head_dim=40, hidden_size=50)
    cache = PagedKVCacheManager(params, 5)
    assert params.size_in_bytes(5 * PAGE_SIZE) == cache.storage.nbytes + cache.hidden.nbytes + cache.scores.nbytes

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import pipelines
from tests.support import MINILM, reference
from tests.support.checkpoints import random_ids


def test_the_smallest_bucket_that_fits_is_used(minilm):
    encoder = minilm.text_encoder()
    encoder.warmup(4, 100)
    for lengths in ([5, 128], [129], [3] * 5, [160]):
        encoder.encode([random_ids(length) for length in lengths])
    assert (encoder.buckets, encoder.buckets_created, encoder.buckets_reused) == ([(1, 160), (4, 128), (5, 32)], 3, 2)


def test_a_frozen_encoder_holds_level_memory(minilm):
    encoder, chance = minilm.text_encoder(granularity=8), random.Random(0)
    encoder.warmup(3, 20)
    encoder.freeze()
    (first,) = encoder.encode([random_ids(20)])
    sizes = []
    for _ in range(1000):
        encoder.encode([random_ids(chance.randint(1, 24)) for _ in range(chance.randint(1, 3))])
        sizes.append(psutil.Process().memory_info().rss)
    assert max(sizes[100:]) - sizes[100] < 8 * 2**20
    reference.assert_close(first, reference.hidden_states(MINILM, random_ids(20)))
    for segments, message in (([[5] * 25], "frozen"), ([[5]] * 4, "frozen"), ([[5], []], "empty"), ([[10**6]], "id")):
        with pytest.raises(pipelines.PipelinesError, match=message):
            encoder.encode(segments)


def test_threads(minilm):
    encoder, batches = minilm.text_encoder(), [[random_ids(length, length)] for length in range(1, 40)]
    with ThreadPoolExecutor(4) as pool:
        for batch, found in zip(batches, list(pool.map(encoder.encode, batches)), strict=True):
            assert np.array_equal(found, encoder.encode(batch))

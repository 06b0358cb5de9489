"""Rows from a stand-in tower take the place of embeddings, in real graphs."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
import torch

import pipelines
from kvcache.manager import KVCacheManager
from kvcache.media import Media
from kvcache.params import NO_LAYERS, Capacity, KVCacheParams
from pipelines.engine.request import Request
from pipelines.engine.sampling import Sampling
from pipelines.models.batcher import Batcher
from pipelines.runtime.replies import all_finished, finished
from tests.support import T5, reference
from tests.support.checkpoints import random_ids
from tests.support.reference import assert_close

PLACEHOLDER, HIDDEN, NEW = 1, 64, 40


def rows_of(data):
    seed, rows = data
    return np.random.default_rng(seed).standard_normal((rows, HIDDEN), np.float32)


def load(folder, **options):
    """With the pictures that its tower has seen."""
    hosted, seen = pipelines.load(folder, **options)._hosted, []
    hosted.model.towers.by_kind["picture"] = lambda data: seen.append(data[0]) or rows_of(data)
    return hosted, seen


def picture(seed, start, rows, *, grid=False):
    """In a grid, each four rows share a position."""
    key = hashlib.sha256(repr((seed, rows, grid)).encode()).digest()
    return Media("picture", key, start, rows, (seed, rows), np.arange(rows)[None] // 4 if grid else None)


def request(*parts, grid=False, logprobs=1, **sampling):
    """A part is a number of text tokens, or a picture's seed and rows."""
    tokens, media = [], []
    for part in parts:
        if isinstance(part, int):
            tokens += random_ids(part, len(tokens))
        else:
            media.append(picture(part[0], len(tokens), part[1], grid=grid))
            tokens += [PLACEHOLDER] * part[1]
    return Request(tokens=tokens, media=media, logprobs=logprobs, sampling=Sampling(max_new_tokens=NEW, **sampling))


def bits(reply):
    return reply.token_ids, [each.logprob for each in reply.scored]


def expected_logprobs(folder, asked, reply):
    model, ids = reference.model(folder), asked.tokens + reply.token_ids
    with torch.no_grad():
        embeddings, positions = model.get_input_embeddings()(torch.tensor(ids)), np.arange(len(ids))
        for each in asked.media:
            span = slice(each.start, each.start + each.rows)
            embeddings[span] = torch.from_numpy(rows_of(each.data))
            if each.positions is not None:
                positions[span] = positions[each.start] + each.positions[0]
                positions[span.stop :] = positions[span].max() + 1 + np.arange(len(ids) - span.stop)
        inputs = {"position_ids": torch.tensor(positions)[None], "attention_mask": torch.ones(1, len(ids))}
        scores = model(inputs_embeds=embeddings[None], **inputs).logits[0].log_softmax(-1)
    return [float(scores[at - 1, ids[at]]) for at in range(len(asked.tokens), len(ids))]


PROMPTS = [(9, (1, 50), 5), (490, (2, 60), 3, (3, 7), 20), ((4, 33),), (70,)]
"""The second has a picture across the end of a chunk, and the third ends in one."""


@pytest.mark.parametrize("grid", [False, True])
@pytest.mark.parametrize("strategy", ["continuous", pytest.param("naive", marks=pytest.mark.extra_compile)])
def test_the_scores_are_those_of_transformers_on_the_same_embeddings(tiny_llama, strategy, grid):
    hosted, _ = load(tiny_llama, cache_strategy=strategy)
    requests = [request(*parts, grid=grid) for parts in PROMPTS]
    replies = all_finished(hosted, requests)
    for asked, reply in zip(requests, replies, strict=True):
        assert_close(bits(reply)[1], expected_logprobs(tiny_llama, asked, reply))
    greedy = all_finished(hosted, [request(*parts, grid=grid, logprobs=None) for parts in PROMPTS])
    assert [reply.token_ids for reply in greedy] == [reply.token_ids for reply in replies]


@pytest.mark.parametrize("grid", [False, True])
def test_same_bits_cached_chunked_and_preempted(tiny_llama, grid):
    def run(hosted, prompts=PROMPTS):
        return all_finished(hosted, [request(*parts, grid=grid) for parts in prompts])

    uncached, _ = load(tiny_llama, prefix_cache=False)
    alone = [bits(*run(uncached, [parts])) for parts in PROMPTS]

    cached, seen = load(tiny_llama)
    assert list(map(bits, run(cached))) == alone
    seen.clear()
    again = run(cached)
    assert list(map(bits, again)) == alone
    assert [reply.end.cached_tokens for reply in again] == [len(reply.request.tokens) - 1 for reply in again]
    assert seen == [4]  # A prompt's last row always runs.

    chunked, _ = load(tiny_llama)
    chunked._engine.scheduler.token_budget = 13
    assert list(map(bits, run(chunked))) == alone

    for prefix_cache in (True, False):
        crowded, _ = load(tiny_llama, kv_cache_tokens=832, prefix_cache=prefix_cache, speculate=True)
        assert list(map(bits, run(crowded))) == alone
        assert crowded.statistics().preemptions


def test_different_pictures_share_only_the_text_before_them(tiny_llama, tmp_path):
    (hosted, _), (fresh, _) = load(tiny_llama), load(tiny_llama)
    all_finished(hosted, [request(64, (1, 50), 5)])
    assert hosted.save_snapshot(tmp_path / "snapshot", None) == 64
    other, placeholders = request(64, (2, 50), 5), replace(request(64, (1, 50), 5), media=())
    for asked in (other, placeholders):
        (reply,) = all_finished(hosted, [asked])
        assert reply.end.cached_tokens == 64
        assert bits(reply) == bits(*all_finished(fresh, [asked]))


def test_a_picture_that_requests_share_is_encoded_once(tiny_llama):
    hosted, seen = load(tiny_llama)
    all_finished(hosted, [request(length, (1, 50), 5, num_beams=length) for length in (1, 2, 3)])
    assert seen == [1]


def test_a_picture_that_cannot_be_encoded_fails_only_its_request(tiny_llama):
    hosted, _ = load(tiny_llama)
    requests = [request(3, (seed, 20), 2) for seed in range(4)]
    requests[0].media[0].data, requests[1].media[0].kind, requests[2].media[0].data = (0, 19), "sound", None
    short, unknown, damaged, sound = finished(hosted, requests)
    assert (
        "was encoded as (19, 64)" in str(short) and "takes no sound" in str(unknown) and isinstance(damaged, TypeError)
    )
    assert_close(bits(sound)[1], expected_logprobs(tiny_llama, requests[3], sound))
    assert hosted.statistics().pages_in_use == 0


def test_positions_on_several_axes():
    cache = KVCacheManager(KVCacheParams(HIDDEN, NO_LAYERS), Capacity(4))
    media = picture(0, 2, 4)
    media.positions, media.embeddings = np.array([[0, 0, 1, 1], [0, 1, 0, 1]]), rows_of(media.data)
    batcher, sequence = Batcher(cache, position_axes=2), cache.claim(media=[media])
    found = []
    for chunk in ([5, 6, PLACEHOLDER], [PLACEHOLDER] * 3 + [7]):
        cache.reserve(sequence, len(chunk) + 1)
        inputs = batcher.decoder_inputs([sequence], [chunk])
        found.append(inputs.arrays["positions"])
        cache.commit(sequence, chunk, np.zeros((len(chunk), HIDDEN)))
    found.append(batcher.next_inputs(inputs, [8], np.array([0, 1])).arrays["positions"])
    assert np.hstack(found).tolist() == [[0, 1, 2, 2, 3, 3, 4, 5], [0, 1, 2, 3, 2, 3, 4, 5]]


@pytest.mark.extra_compile
def test_media_as_an_encoder_decoders_source():
    hosted, model = pipelines.load(T5)._hosted, reference.model(T5, "AutoModelForSeq2SeqLM")
    sounds = [np.random.default_rng(seed).standard_normal((40, 512), np.float32) * 10 for seed in range(2)]
    hosted.model.towers.by_kind["sound"] = sounds.__getitem__
    for number in (0, 1, 0):
        media = [Media("sound", bytes([number]) * 16, 0, 40, number)]
        asked = Request(tokens=[0], source=[0] * 40, media=media, logprobs=0, sampling=Sampling(max_new_tokens=6))
        (reply,) = all_finished(hosted, [asked])
        with torch.no_grad():
            labels = torch.tensor([reply.token_ids])
            scores = model(inputs_embeds=torch.from_numpy(sounds[number])[None], labels=labels).logits.log_softmax(-1)
        assert_close(bits(reply)[1], scores[0, range(6), labels[0]].numpy())

"""One runtime for every client and every task."""

import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pipelines
from pipelines.options import EmbeddingOptions, GenerationOptions, LoadOptions
from pipelines.runtime.host import Host, find
from pipelines.runtime.hosted import Ticket
from pipelines.runtime.replies import all_finished
from tests.support import GPT2, MINILM, SMOL, reference
from tests.support.checkpoints import random_ids
from tests.support.processes import wait_for


def batches_of(hosted, monkeypatch):
    """The first token of each text of each batch, from now on."""
    batches, execute = [], hosted.model.execute
    monkeypatch.setattr(
        hosted.model, "execute", lambda texts: batches.append([text.tokens[1] for text in texts]) or execute(texts)
    )
    return batches


def test_two_threads_that_embed_share_a_batch(minilm, monkeypatch):
    texts, hosted = ["cat", "dog"], minilm._hosted
    alone = [minilm.embed(text) for text in texts]
    batches, submitted, submit = batches_of(hosted, monkeypatch), threading.Barrier(2), hosted.submit
    monkeypatch.setattr(hosted, "submit", lambda *order: (submit(*order), submitted.wait()))
    with ThreadPoolExecutor(2) as pool:
        assert np.array_equal(list(pool.map(minilm.embed, texts)), alone)
    assert [len(batch) for batch in batches] == [2]


def test_a_text_does_not_wait_behind_two_thousand(minilm, monkeypatch):
    hosted = minilm._hosted
    make, _ = hosted.pooling_builder.for_embedding(EmbeddingOptions())
    many, batches = [make("cat") for _ in range(2048)], batches_of(hosted, monkeypatch)
    hosted.submit(Ticket(lambda events: None), many)
    hosted.step()
    minilm.embed("dog")
    hosted.cancel(many)
    assert len(batches) == 2
    assert minilm.tokenize("dog")[1] in batches[1]


def test_the_hosts_thread_steps_all_its_models_while_a_caller_does_too(tiny_llama, model, minilm):
    host, options = Host(), LoadOptions()
    generator, embedder = (host.load(find(str(name), options), options) for name in (tiny_llama, MINILM))
    generate = generator.builder.with_options(GenerationOptions(max_new_tokens=90, ignore_eos=True))
    embed, _ = embedder.pooling_builder.for_embedding(EmbeddingOptions())
    tokens, vectors, failures = [], [], []
    host.start(lambda: failures.append(1))
    listen = Ticket(lambda events: tokens.extend(token for each in events for token in getattr(each, "token_ids", ())))
    generator.submit(listen, [generate([5])])
    embedder.submit(Ticket(lambda events: vectors.append(events[0].values)), [embed("cat")])
    (blocking,) = all_finished(generator, [generate([6])])
    wait_for(lambda: vectors and len(tokens) == 90)
    host.stop()
    expected = model.generate([[5], [6]], max_new_tokens=90, ignore_eos=True)
    assert ([tokens, blocking.token_ids], failures) == ([each.token_ids for each in expected], [])
    assert np.array_equal(vectors[0], minilm.embed("cat"))


def test_ctrl_c_in_a_step_ends_every_request_and_leaves_the_model_usable(model, monkeypatch):
    expected = model.generate([5], max_new_tokens=9).token_ids
    other = model.stream([6], ignore_eos=True)
    next(other)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model._model, "execute", interrupt)
        model.generate([5])
    with pytest.raises(pipelines.PipelinesError, match="interrupted"):
        list(other)
    assert model.generate([5], max_new_tokens=9).token_ids == expected


def test_a_forward_that_finds_no_room_keeps_its_sequence(tiny_llama):
    ids, sequence = random_ids(100), pipelines.load(tiny_llama, kv_cache_tokens=128).sequence()
    sequence.forward(ids)
    with pytest.raises(pipelines.PipelinesError, match="no room"):
        sequence.forward(random_ids(200, 1), start=10)
    assert sequence.token_ids == ids
    reference.assert_close(sequence.forward([5]).logits, reference.logits(tiny_llama, [*ids, 5])[-1:])


def test_an_interrupted_forward_keeps_its_sequence(model, tiny_llama, monkeypatch):
    ids, sequence, execute = random_ids(700), model.sequence(), model._model.execute
    sequence.forward(ids)

    def interrupt_the_second_chunk(inputs, *rest):
        if inputs.sequences[0].length > 10:
            raise KeyboardInterrupt
        return execute(inputs, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model._model, "execute", interrupt_the_second_chunk)
        sequence.forward(random_ids(700, 1), start=10)
    reference.assert_close(sequence.forward([5]).logits, reference.logits(tiny_llama, [*ids, 5])[-1:])


def test_a_model_is_freed_with_its_last_user(tiny_llama):
    model = pipelines.load(tiny_llama)
    stream, hosted = model.stream([5], ignore_eos=True), weakref.ref(model._hosted)
    next(stream)
    del model, stream
    assert hosted() is None


def test_a_decoder_embeds_if_its_bundle_has_that_head(tiny_llama, tmp_path):
    pipelines.export(tiny_llama, tmp_path / "bundle")
    manifest = json.loads((tmp_path / "bundle" / "manifest.json").read_text())
    manifest["contents"]["embedding"] = {"pooling": ["last"], "steps": []}
    (tmp_path / "bundle" / "manifest.json").write_text(json.dumps(manifest))
    loaded, texts = pipelines.load(tmp_path / "bundle"), ["the thin end", "a" * 70]
    expected = [reference.hidden_states(tiny_llama, loaded.tokenize(text))[-1] for text in texts]
    reference.assert_close(loaded.embed(texts), np.array(expected))


def test_models_loaded_together_stay_within_one_budget(smol, gpt2, minilm, monkeypatch):
    options = LoadOptions(draft="none")
    wanted = [(find(name, options), options) for name in (SMOL, MINILM, GPT2)]
    weights = sum(bundle.weight_bytes for bundle, _ in wanted)
    monkeypatch.setattr("pipelines.runtime.host.available_memory", lambda gpu: weights + 80 * 2**20)
    caches = [hosted.model.cache_bytes for hosted in Host().load_together(wanted)]
    assert min(caches[0], caches[2]) > 25 * 2**20
    assert sum(caches) <= 80 * 2**20
    monkeypatch.setattr("pipelines.runtime.host.available_memory", lambda gpu: weights - 2**20)
    with pytest.raises(pipelines.PipelinesError, match=f"the weights of {SMOL} and {MINILM} and {GPT2} need"):
        Host().load_together(wanted)

"""T5 and BART against transformers."""

import pytest

import pipelines
from benchmarks.workloads import PROSE
from tests.support import FLAN, T5, reference
from tests.support.checkpoints import edit_json, random_ids, tiny
from tests.support.reference import assert_close

slow, extra_compile = pytest.mark.slow, pytest.mark.extra_compile
SOURCES = ["translate English to German: The house is wonderful.", f"summarize: {PROSE[:1200]}"]


def decode(name, ids):
    return reference.tokenizer(name).decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@pytest.fixture(scope="module")
def t5():
    return pipelines.load(T5)


@pytest.fixture
def bart(tmp_path):
    return tiny(tmp_path / "bart", "bart", auto="AutoModelForSeq2SeqLM")


@pytest.mark.parametrize(
    "name", [T5, pytest.param(FLAN, marks=extra_compile), pytest.param("google/flan-t5-base", marks=slow)]
)
def test_greedy(name):
    completions = pipelines.load(name).generate(SOURCES, max_new_tokens=30, logprobs=0)
    for source, completion in zip(SOURCES, completions, strict=True):
        ids = reference.tokenizer(name).encode(source)
        assert completion.token_ids == reference.translate(name, ids, max_new_tokens=30)
        assert completion.text == decode(name, completion.token_ids)
        assert_close(completion.logprobs.token_logprobs, reference.target_logprobs(name, ids, completion.token_ids))


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 4},
        {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 2},
        {"num_beams": 2, "early_stopping": "never", "min_new_tokens": 15},
        {"num_beams": 12, "length_penalty": 0.0},
    ],
)
def test_beams(t5, options):
    found = [each.token_ids for each in t5.generate(SOURCES, max_new_tokens=24, **options)]
    assert found == [reference.translate(T5, t5.tokenize(each), max_new_tokens=24, **options) for each in SOURCES]


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.extra_compile
def test_bart_honours_its_generation_config(bart, file):
    """Like bart-large-cnn, it starts with its EOS id and a forced BOS."""
    settings = {"decoder_start_token_id": 2, "forced_bos_token_id": 0, "forced_eos_token_id": 2, "num_beams": 3}
    settings |= {"min_length": 8, "max_length": 20, "no_repeat_ngram_size": 2, "length_penalty": 2.0}
    ids = random_ids(70)
    expected = reference.translate(bart, ids, **settings)
    if file == "config.json":
        (bart / "generation_config.json").unlink()
    edit_json(bart / file, **settings)
    assert pipelines.load(bart).generate(ids).token_ids == expected


@pytest.mark.extra_compile
def test_bart_scores_a_token_that_it_may_not_generate(bart):
    banned = reference.tokenizer(bart).encode("the target")[1]
    edit_json(bart / "generation_config.json", bad_words_ids=[[banned]])
    loaded = pipelines.load(bart)
    found = loaded.score("the target", source="a source").logprobs.token_logprobs
    assert_close(found, reference.target_logprobs(bart, loaded.tokenize("a source"), loaded.tokenize("the target")))


@slow
def test_bart_large_cnn_with_its_own_defaults():
    name = "facebook/bart-large-cnn"
    loaded, ids = pipelines.load(name), reference.tokenizer(name).encode(PROSE[:1500])
    expected = reference.translate(name, ids)
    assert len(expected) > 50
    assert loaded.generate(PROSE[:1500]).text == decode(name, expected)


def test_same_bits_alone_batched_and_imported(t5, tmp_path):
    # The last two answers begin alike, so pages that were shared by mistake would show.
    sources = [*SOURCES, "translate English to German: The house is small."]
    pipelines.export(T5, tmp_path / "bundle")
    imported = pipelines.load(tmp_path / "bundle", prefix_cache=False, threads=1, max_batch_size=1)
    alone = [imported.generate(each, max_new_tokens=20, logprobs=3).logprobs for each in sources]
    assert alone[0].tokens[:2] == alone[2].tokens[:2]
    assert [each.logprobs for each in t5.generate(sources * 2, max_new_tokens=20, logprobs=3)] == alone * 2


def test_two_sources_never_share_decoder_pages(t5):
    target = "Das Haus ist wunderbar. " * 12
    for source in SOURCES:
        expected = reference.target_logprobs(T5, t5.tokenize(source), t5.tokenize(target))
        assert_close(t5.score(target, source=source).logprobs.token_logprobs, expected)


def test_a_long_source_is_refused_or_cut(t5):
    long = f"summarize: {PROSE[:4000]}"
    with pytest.raises(pipelines.PipelinesError, match=f"{len(t5.tokenize(long))} tokens.*512"):
        t5.generate(long)
    cut = reference.tokenizer(T5).encode(long, truncation=True, max_length=40)
    short = pipelines.load(T5, max_source_length=40, max_length=9)
    assert short.generate(long, truncate=True).token_ids == reference.translate(T5, cut, max_new_tokens=8)
    with pytest.raises(pipelines.PipelinesError, match="echo"):
        t5.generate("Hello", echo=True)


def test_n_positions_is_a_default_and_not_a_limit():
    loaded, source = pipelines.load(T5, max_source_length=1024), f"summarize: {PROSE[:3000]}"
    ids = loaded.tokenize(source)
    assert 512 < len(ids) <= 1024
    assert loaded.generate(source, max_new_tokens=12).token_ids == reference.translate(T5, ids, max_new_tokens=12)


@extra_compile
def test_an_id_without_a_piece_decodes():
    completion = pipelines.load(FLAN).generate("Hi", max_new_tokens=2, logit_bias={32127: 100}, logprobs=2)
    assert (completion.token_ids, completion.text) == ([32127, 32127], "")


@slow
def test_a_checkpoint_of_the_encoder_alone_embeds(tmp_path):
    loaded = pipelines.load(tiny(tmp_path, "t5", auto="AutoModelForTextEncoding"))
    expected = reference.hidden_states(tmp_path, loaded.tokenize("Hello"), "T5EncoderModel").mean(axis=0)
    assert_close(loaded.embed("Hello", pooling="mean", normalize=False), expected)


def test_the_encoder_alone(t5):
    segments = [random_ids(300), [5], random_ids(33)]
    for ids, states in zip(segments, t5.text_encoder().encode(segments), strict=True):
        assert_close(states, reference.hidden_states(T5, ids, "T5EncoderModel"))

"""Each setting of a checkpoint that changes a result is followed, or stops the model."""

import pytest
import transformers

import pipelines
from pipelines.checkpoints.unsupported_settings import UNSUPPORTED
from pipelines.prompts.defaults import IN_CHECKPOINT
from tests.support import reference
from tests.support.checkpoints import copy_of, edit_json, random_ids

IDS = random_ids(12)
FOLLOWED = """do_sample max_length min_length bos_token_id eos_token_id stop_strings renormalize_logits bad_words_ids
    suppress_tokens begin_suppress_tokens"""
WITHOUT_EFFECT = """use_mtp use_cache cache_implementation cache_config max_cache_len remove_invalid_values
    num_return_sequences output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    pad_token_id is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
    speculation_type compile_config disable_compile continuous_batching_config low_memory prefill_chunk_size
    _from_model_config transformers_version"""


@pytest.fixture
def configured(tiny_llama, tmp_path):
    def configured(**settings):
        folder = copy_of(tiny_llama, tmp_path / "model")
        edit_json(folder / "generation_config.json", **settings, _from_model_config=False)
        return folder

    return configured


def test_every_setting_of_transformers_is_accounted_for():
    known = {*IN_CHECKPOINT, *UNSUPPORTED, *FOLLOWED.split(), *WITHOUT_EFFECT.split()}
    assert transformers.GenerationConfig().to_dict().keys() <= known


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("setting", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"])
def test_banned_tokens_are_those_of_transformers(model, configured, setting, beams):
    options = {"max_new_tokens": 20, "num_beams": beams}
    free = model.generate(IDS, **options).token_ids
    bans = {
        "suppress_tokens": [free[5], free[12], 10**6],
        "begin_suppress_tokens": free[:3],
        "bad_words_ids": [[IDS[-1], free[0]], free[4:7], [free[9]]],
    }
    folder = configured(**{setting: bans[setting]}, renormalize_logits=beams > 1)
    expected = reference.generate(folder, IDS, **options)
    for speculate in (False, True):
        assert pipelines.load(folder, speculate=speculate).generate(IDS, **options).token_ids == expected != free
    assert pipelines.load(folder, ignore_setting=setting).generate(IDS, **options).token_ids == free


def test_a_suppressed_token_is_never_sampled(configured):
    allowed = {65, 66, 67}
    loaded = pipelines.load(configured(suppress_tokens=[token for token in range(1000) if token not in allowed]))
    assert set(loaded.generate(IDS, temperature=5, seed=0, max_new_tokens=60).token_ids) == allowed


def test_stop_strings(parrot, tmp_path):
    folder = copy_of(parrot, tmp_path / "model")
    edit_json(folder / "generation_config.json", stop_strings=[" so"])
    assert pipelines.load(folder).generate("Hi").text == "It is"


def test_an_unsupported_setting_is_refused_until_it_is_named(model, configured):
    folder = configured(encoder_repetition_penalty=1.3, typical_p=0.5, guidance_scale=1, chat_format="ours")
    with pytest.raises(pipelines.PipelinesError, match=r"ignore_setting .*: encoder_repetition_penalty = 1.3$"):
        pipelines.load(folder)
    with pytest.raises(pipelines.PipelinesError, match="names top_a, which"):
        pipelines.load(folder, ignore_setting=["encoder_repetition_penalty", "top_a"])
    loaded = pipelines.load(folder, ignore_setting="encoder_repetition_penalty")
    assert loaded.generate(IDS, max_new_tokens=5).token_ids == model.generate(IDS, max_new_tokens=5).token_ids

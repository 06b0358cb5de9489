"""Each setting that sentence-transformers saves is followed, or refused by name."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import pipelines
from benchmarks.workloads import PROSE
from tests.support import MINILM, RERANKER
from tests.support.checkpoints import edit_json
from tests.support.reference import assert_close

TEXTS = ["A cat [SEP] sits.", PROSE[:3000], PROSE[:40000]]
QUERY = "Where does the cat sit?"


def saved(model, folder):
    model.save(str(folder), create_model_card=False)
    return folder


def assert_ranks_alike(folder, theirs):
    ranked = sorted(pipelines.load(folder).rerank(QUERY, TEXTS, truncate=True), key=lambda each: each.index)
    assert_close([each.relevance_score for each in ranked], theirs.predict([(QUERY, text) for text in TEXTS]), 1e-4)


def test_truncate_dim(tmp_path):
    theirs = SentenceTransformer(MINILM, truncate_dim=64)
    loaded = pipelines.load(saved(theirs, tmp_path))
    assert loaded.embed(TEXTS, truncate=True).shape == (3, 64)
    assert_close(loaded.embed(TEXTS, truncate=True), theirs.encode(TEXTS), 1e-4)
    normalized = theirs.encode(TEXTS)
    assert_close(
        loaded.embed(TEXTS, normalize=True, truncate=True),
        normalized / np.linalg.norm(normalized, axis=1)[:, None],
        1e-4,
    )
    assert_close(loaded.embed(TEXTS, dimensions=384, truncate=True), theirs.encode(TEXTS, truncate_dim=384), 1e-4)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("tokenizer_config.json", {"truncation_side": "left"}),
        ("tokenizer_config.json", {"split_special_tokens": True}),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 20}}}),
        ("sentence_bert_config.json", {"tokenizer_args": {"model_max_length": 20}}),
        ("config_sentence_transformers.json", {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}),
    ],
)
def test_an_embedders_settings(minilm, tmp_path, file, changes):
    edit_json(saved(SentenceTransformer(MINILM), tmp_path) / file, **changes)
    found = pipelines.load(tmp_path).embed(TEXTS, truncate=True)
    assert_close(found, SentenceTransformer(str(tmp_path)).encode(TEXTS), 1e-4)
    assert np.abs(found - minilm.embed(TEXTS, truncate=True)).max() > 1e-2


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("tokenizer_config.json", {"truncation_side": "left"}),
        ("tokenizer_config.json", {"model_input_names": ["input_ids", "attention_mask"]}),
        ("config_sentence_transformers.json", {"prompts": {"query": "Dogs? "}, "default_prompt_name": "query"}),
        ("config_sentence_transformers.json", {"activation_fn": "torch.nn.modules.activation.Tanh"}),
    ],
)
def test_a_cross_encoders_settings(tmp_path, file, changes):
    edit_json(saved(CrossEncoder(RERANKER, activation_fn=torch.nn.Sigmoid()), tmp_path) / file, **changes)
    assert_ranks_alike(tmp_path, CrossEncoder(str(tmp_path)))


@pytest.mark.parametrize(("inner", "outer"), [(None, torch.nn.Sigmoid()), (torch.nn.Sigmoid(), torch.nn.Identity())])
def test_a_cross_encoder_of_pooling_and_a_dense_layer(tmp_path, inner, outer):
    torch.manual_seed(0)
    head = modules.Dense(384, 1, activation_function=inner, module_output_name="scores")
    theirs = CrossEncoder(
        modules=[modules.Transformer(MINILM), modules.Pooling(384, "mean"), head], activation_fn=outer
    )
    assert_ranks_alike(saved(theirs, tmp_path), theirs)


def test_an_embedder_made_from_a_cross_encoder_embeds(tmp_path):
    theirs = SentenceTransformer(RERANKER)
    edit_json(saved(theirs, tmp_path) / "config.json", architectures=["BertForSequenceClassification"])
    assert_close(pipelines.load(tmp_path).embed(TEXTS, truncate=True), theirs.encode(TEXTS), 1e-4)


@pytest.mark.parametrize(
    ("file", "changes", "name"),
    [
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"activation_fn": "torch.nn.Softplus"}, "Softplus"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task"),
        ("sentence_bert_config.json", {"config_args": {"num_hidden_layers": 2}}, "num_hidden_layers"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special"),
        ("sentence_bert_config.json", {"modality_config": {"message": {"method": "forward"}}}, "message"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Normalize/config.json", {"module_output_name": "other"}, "module_output_name"),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, file, changes, name):
    edit_json(saved(SentenceTransformer(MINILM), tmp_path) / file, **changes)
    with pytest.raises(pipelines.PipelinesError, match=name):
        pipelines.load(tmp_path)

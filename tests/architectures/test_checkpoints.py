"""Checkpoints as training tools save them: nothing that transformers would act on is dropped in silence."""

import io
import itertools
import re
import shutil
import subprocess
import sys
import tokenize

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import pipelines
from architectures.fingerprint import without_comments
from tests.support import FLAN, GPT2, MINILM, RERANKER, ROOT, SMOL, T5, reference
from tests.support.checkpoints import (
    TEMPLATE,
    byte_tokenizer,
    copy_of,
    edit_json,
    random_ids,
    save_tokenizer,
    sentencepiece_model,
    tiny,
)
from tests.support.reference import assert_close, assert_decoder_matches, echoed

IDS = random_ids(40)
slow, extra_compile = pytest.mark.slow, pytest.mark.extra_compile
FINGERPRINT = "from architectures.fingerprint import source_fingerprint as f; print(f())"


def add_differing(*names):
    """Adds tensors that are the embeddings with their rows shifted."""

    def add(weights):
        embeddings = next(tensor for tensor in weights.values() if tensor.shape[0] == 300)
        weights.update({name: np.roll(embeddings, shift, axis=0) for shift, name in enumerate(names, 1)})

    return add


@pytest.mark.parametrize("family", ["llama", pytest.param("gpt2", marks=extra_compile)])
def test_a_head_that_differs_unties_a_decoder(tmp_path, family):
    tied = tiny(tmp_path / "tied", family)
    folder = copy_of(tied, tmp_path / "copy", tensors=add_differing("lm_head.weight"))
    assert_decoder_matches(pipelines.load(folder), folder, IDS)
    assert np.abs(reference.logprobs(folder, IDS) - reference.logprobs(tied, IDS)).max() > 1


@slow
def test_a_real_model_with_two_rows_of_its_head_swapped(tmp_path):
    theirs, tokenizer = reference.model.__wrapped__(SMOL), reference.tokenizer(SMOL)
    rows = tokenizer.encode(" Paris Rome")
    head = theirs.lm_head.weight.numpy().copy()
    head[rows] = head[rows[::-1]]
    theirs.save_pretrained(tmp_path / "tied")
    tokenizer.save_pretrained(tmp_path / "tied")
    folder = copy_of(tmp_path / "tied", tmp_path / "copy", tensors=lambda all: all.update({"lm_head.weight": head}))
    assert pipelines.load(folder).generate("The capital of France is", raw=True, max_new_tokens=2).text == " Rome."


@extra_compile
@pytest.mark.parametrize(("family", "prefix"), [("t5", ""), ("bart", "model.")])
def test_each_tensor_that_differs_is_untied_in_an_encoder_decoder(tmp_path, family, prefix):
    names = "lm_head.weight", f"{prefix}encoder.embed_tokens.weight", f"{prefix}decoder.embed_tokens.weight"
    tied = tiny(tmp_path / "tied", family, auto="AutoModelForSeq2SeqLM")
    folder = copy_of(tied, tmp_path / "copy", tensors=add_differing(*names))
    loaded = pipelines.load(folder)
    ids = loaded.tokenize("a source"), loaded.tokenize("the target")
    expected = reference.target_logprobs(folder, *ids)
    assert_close(loaded.score("the target", source="a source").logprobs.token_logprobs, expected)
    assert np.abs(expected - reference.target_logprobs(tied, *ids)).max() > 0.1


def test_a_tied_head_stands_in_for_missing_embeddings(tiny_llama, model, tmp_path):
    def rename(weights):
        weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")

    assert echoed(pipelines.load(copy_of(tiny_llama, tmp_path / "copy", tensors=rename)), IDS) == echoed(model, IDS)


def test_tied_weights_cannot_be_set_apart(model):
    embeddings = model.get_input_embeddings()
    with pytest.raises(pipelines.PipelinesError, match="are tied"):
        model.set_weights({"model.embed_tokens.weight": embeddings, "lm_head.weight": -embeddings})


def test_an_adapter_among_the_weights_is_refused_as_what_it_is(tiny_llama, tmp_path):
    lora = {"model.layers.0.self_attn.q_proj.lora_A.default.weight": np.ones((2, 64), np.float32)}
    within = copy_of(tiny_llama, tmp_path / "within", tensors=lambda weights: weights.update(lora))
    with pytest.raises(pipelines.PipelinesError, match=r"peft adapter.*merge_and_unload"):
        pipelines.load(within)


def test_unused_tensors_are_announced_at_every_start(tiny_llama, tmp_path, caplog):
    spare = {name: np.ones(64, np.float32) for name in ("v_head.weight", "model.rotary_emb.inv_freq")}
    folder = copy_of(tiny_llama, tmp_path / "copy", tensors=lambda weights: weights.update(spare))
    pipelines.export(folder, tmp_path / "bundle")
    pipelines.load(folder), pipelines.load(tmp_path / "bundle")
    assert [message.endswith("not used: v_head.weight.") for message in caplog.messages] == [True] * 3


@pytest.mark.extra_compile
def test_a_head_that_does_not_run_is_announced(tmp_path, caplog):
    pipelines.load(tiny(tmp_path, "distilbert", auto="AutoModelForTokenClassification"))
    assert "has a head or other tensors that are not used (classifier.bias, classifier.weight)" in caplog.text


@pytest.mark.parametrize("name", [SMOL, GPT2, T5, pytest.param(FLAN, marks=extra_compile), MINILM, RERANKER])
def test_usual_checkpoints_announce_nothing(name, caplog):
    pipelines.load(name)
    assert caplog.messages == []


def test_weights_under_another_name_or_format(tiny_llama, model, tmp_path):
    folder = copy_of(tiny_llama, tmp_path / "copy")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(pipelines.PipelinesError, match=r"only pytorch_model\.bin.*save_pretrained"):
        pipelines.load(folder)
    (folder / "pytorch_model.bin").rename(folder / "tuned.safetensors")
    with pytest.raises(pipelines.PipelinesError, match=r"tuned\.safetensors, name it with --weight-path"):
        pipelines.load(folder)
    shutil.copy(tiny(tmp_path / "other", seed=1) / "model.safetensors", folder)
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert echoed(pipelines.load(folder), IDS) == echoed(model, IDS)


def test_a_chat_also_ends_at_the_tokenizers_eos(tiny_llama, tmp_path):
    folder = copy_of(tiny_llama, tmp_path / "copy", eos_token_id=0)
    edit_json(folder / "generation_config.json", eos_token_id=0)
    loaded, forced = pipelines.load(folder), {"logit_bias": {2: 100}, "max_new_tokens": 4}
    chat = loaded.generate("Hi", **forced)
    assert (chat.token_ids, chat.finish_reason) == ([2], "stop")
    assert loaded.generate("Hi", json_schema={"type": "integer"}, **forced).token_ids[-1] == 2
    assert loaded.generate("Hi", raw=True, **forced).token_ids == [2] * 4


@pytest.mark.parametrize("frame", [None, "<s> $A"])
def test_add_bos_token_gives_one_bos(tiny_llama, model, tmp_path, frame):
    folder = copy_of(tiny_llama, tmp_path / "copy")
    save_tokenizer(folder, byte_tokenizer(frame=frame), "{{ bos_token }}" + TEMPLATE)
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, tokenizer_class="LlamaTokenizerFast")
    loaded = pipelines.load(folder)
    assert loaded.tokenize("def f") == [0, *model.tokenize("def f")]
    assert echoed(loaded, "def f", raw=True) == echoed(model, [0, *model.tokenize("def f")])
    assert len(echoed(loaded, "Hi")) == len(echoed(model, "Hi")) + 1


def test_split_special_tokens(tiny_llama, tmp_path):
    folder = copy_of(tiny_llama, tmp_path / "copy")
    edit_json(folder / "tokenizer_config.json", split_special_tokens=True)
    assert pipelines.load(folder).tokenize("a<s>") == reference.tokenizer(folder).encode("a<s>")
    assert len(reference.tokenizer(folder).encode("a<s>")) == 4


def test_only_a_sentencepiece_model(tiny_llama, tmp_path):
    folder, theirs = copy_of(tiny_llama, tmp_path / "copy"), sentencepiece_model()
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(theirs.serialized_model_proto())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    assert pipelines.load(folder).tokenize("Hello in the 日本") == theirs.encode("Hello in the 日本", add_bos=True)


def test_t5_with_only_its_sentencepiece_model(tmp_path):
    for name in ("config.json", "spiece.model", "model.safetensors"):
        (tmp_path / name).symlink_to(hf_hub_download(T5, name))
    assert pipelines.load(tmp_path).generate("translate English to German: Good morning.").text == "Guten Morgen."


def test_a_broken_template_is_announced_with_its_line(tiny_llama, model, tmp_path, caplog):
    folder = copy_of(tiny_llama, tmp_path / "copy")
    (folder / "chat_template.jinja").write_text("{{ bos_token }}\n\n{% if %}")
    loaded = pipelines.load(folder)
    assert "chat template that is broken (line 3" in caplog.text
    assert echoed(loaded, "Hi", raw=True) == echoed(model, "Hi", raw=True)
    with pytest.raises(pipelines.PipelinesError, match="line 3"):
        loaded.generate("Hi")


def test_an_edit_to_any_source_of_a_graph_changes_the_fingerprint(tmp_path):
    for package in ("architectures", "kvcache"):
        shutil.copytree(ROOT / package, tmp_path / package)

    def fingerprint():
        return subprocess.check_output([sys.executable, "-c", FINGERPRINT], cwd=tmp_path)

    def edit(name, addition):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with (tmp_path / name).open("a") as file:
            file.write(addition)
        return fingerprint()

    first = fingerprint()
    for name in ("architectures/kernels/common.mojo", "architectures/layers/net.py"):
        assert edit(name, """\n# It's a "comment".\n\"\"\"A docstring,\n# in two lines.\"\"\"\n""") == first
    names = "architectures/weights/specs.py", "architectures/kernels/new/deep.mojo", "kvcache/params.py"
    edited = [edit(name, code) for name in names for code in ('a = "# 1"\n', "b = '#'  # 2\n")]
    assert len({first, *edited}) == 7


def test_the_fingerprint_drops_nothing_but_comments():
    for path in (ROOT / "architectures").rglob("*.py"):
        source = path.read_bytes()
        # Python's own tokenizer is the reference.
        tokens = list(tokenize.tokenize(io.BytesIO(source).readline))[1:]
        for before, each in itertools.pairwise(tokens):  # Only docstrings have three quotation marks.
            assert not each.string.startswith('"""') or not before.string.strip() or before.type == tokenize.COMMENT
        kept = [each.string for each in tokens if each.type != tokenize.COMMENT and not each.string.startswith('"""')]
        assert without_comments(source).decode().replace(" ", "").replace("\n", "") == re.sub(
            "[ \n]", "", "".join(kept)
        )

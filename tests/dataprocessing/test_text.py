"""The tokenizer, the chat template and the streaming detokenizer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataprocessing.batches import batch_padded_tokens_and_mask
from dataprocessing.chat import ChatTemplate
from dataprocessing.detokenizer import Detokenizer
from dataprocessing.errors import InputError
from dataprocessing.tokenizer import Tokenizer
from tests.support import GPT2, MINILM, SMOL, T5, reference

ALPHABET = "ab é😀"


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    found = {}
    for name in (GPT2, T5, MINILM):
        path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
        reference.tokenizer(name).backend_tokenizer.save(str(path))
        found[name] = Tokenizer(path, {})
        found[name].backend.no_padding()
        found[name].backend.no_truncation()
    return found


@given(st.lists(st.binary(max_size=3) | st.sampled_from([b"\xf0\x9f", b"\x98", b"\x80", b"\xc3"])))
def test_a_stream_joins_to_the_whole(pieces):
    stream = Detokenizer()
    assert "".join(map(stream.push, pieces)) + stream.flush() == b"".join(pieces).decode(errors="replace")


@given(st.text(ALPHABET), st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=3), st.integers(1, 5))
def test_nothing_of_a_stop_leaks_and_nothing_else_is_lost(text, stops, size):
    stream, data, sent, expected = Detokenizer(stops), text.encode(), "", text
    for end in range(size, len(data) + size, size):
        sent += stream.push(data[end - size : end])
        seen = data[:end].decode(errors="ignore")
        if found := [seen.index(stop) for stop in stops if stop in seen]:
            expected = seen[: min(found)]
            break
    assert sent + stream.flush() == expected
    assert stream.stopped == (expected != text)


@given(st.text())
def test_pieces_join_to_the_text(tokenizers, text):
    assert b"".join(map(tokenizers[GPT2].piece, tokenizers[GPT2].encode(text))) == text.encode()


def test_sentencepiece_keeps_a_leading_space_except_at_the_start(tokenizers):
    paris = tokenizers[T5].encode("Paris")[0]
    assert (tokenizers[T5].piece(paris), tokenizers[T5].piece(paris, True)) == (b" Paris", b"Paris")


@given(st.integers(1, 30), st.integers(1, 30), st.integers(5, 40))
def test_a_pair_is_cut_as_the_reference_cuts_it(tokenizers, first, second, limit):
    ours, _ = tokenizers[MINILM].encode_within("a " * first, limit, "b " * second)
    theirs = reference.tokenizer(MINILM)("a " * first, "b " * second, truncation=True, max_length=limit)
    assert (ours.ids, ours.type_ids) == (theirs.input_ids, theirs.token_type_ids)


def test_a_template_renders_as_in_transformers():
    theirs = reference.tokenizer(SMOL)
    turns = [{"role": role, "content": "{{ 1 + 1 }} <b>\n"} for role in ("user", "assistant", "user")]
    expected = theirs.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    assert ChatTemplate(theirs.chat_template, {}).render(turns) == expected


@pytest.mark.parametrize("source", ["{{ messages.__class__.__mro__ }}", "{{ raise_exception('no') }}", "{% if %}"])
def test_a_template_that_misbehaves_is_an_input_error(source):
    with pytest.raises(InputError, match="chat template"):
        ChatTemplate(source, {}).render([{"role": "user", "content": "Hi"}])


def test_padding_is_masked():
    batch = batch_padded_tokens_and_mask([[5, 6, 7], [8]], pad_to_multiple_of=4)
    assert batch.tokens.tolist() == [[5, 6, 7, 0], [8, 0, 0, 0]]
    assert (batch.mask[:, 0] == 0).tolist() == [[True, True, True, False], [True, False, False, False]]

"""The tokenizer, the chat template and the streaming detokenizer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.workloads import PROSE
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


@given(st.lists(st.sampled_from(["a", "b", "<X>", "<Y>"])), st.data())
def test_stops_that_spell_special_tokens(units, data):
    """X and Y are special: they add no text, and match only where a stop spells them."""
    parts = st.lists(st.sampled_from(["a", "b", "<X>", "<Y>"]), min_size=1, max_size=3)
    stops = data.draw(st.lists(parts, min_size=1, max_size=2))
    named = {unit for stop in stops for unit in stop}
    stream, sent, cut = Detokenizer(["".join(stop) for stop in stops]), "", None
    for count, unit in enumerate(units, 1):
        sent += stream.push(unit.encode()) if len(unit) == 1 else stream.push_special(unit)
        starts = []
        for kept in ({"a", "b"}, {"a", "b", *named}):
            places = [i for i in range(count) if units[i] in kept]
            starts += [places[-len(stop)] for stop in stops if [units[i] for i in places[-len(stop) :]] == stop]
        if starts:
            cut = min(starts)
            break
    assert sent + stream.flush() == "".join(unit for unit in units[:cut] if len(unit) == 1)
    assert stream.stopped == (cut is not None)


@pytest.mark.parametrize("name", [MINILM, T5, GPT2])
@pytest.mark.parametrize("text", [PROSE[:100000], "x" * 40000 + PROSE[:9000], "日本語 😀 " * 9000], ids=range(3))
def test_a_long_text_is_cut_as_if_it_had_been_read_whole(tokenizers, name, text):
    ours, length = tokenizers[name].encode_within(text, 100)
    assert ours.ids == reference.tokenizer(name).encode(text, truncation=True, max_length=100)
    assert length > 100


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

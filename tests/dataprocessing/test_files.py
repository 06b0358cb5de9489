"""Files as people save them."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataprocessing.errors import InputError
from dataprocessing.files.decoding import read_text
from dataprocessing.files.inputs import InputFile

TEXTS = ["Café, s’il vous plaît", 'He said "no"; she left', "Costs 5 €"]
IDS = ["007", "b", "c"]


def table(rows, separator=","):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(rows)
    return out.getvalue()


ROWS = [("id", "text"), *zip(IDS, TEXTS, strict=True)]
CLEAN = {
    "txt": "".join(f"{text}\n" for text in TEXTS),
    "jsonl": "".join(json.dumps({"id": id, "text": text}, ensure_ascii=False) + "\n" for id, text in ROWS[1:]),
    "json": json.dumps([{"id": id, "text": text} for id, text in ROWS[1:]], ensure_ascii=False, indent=1) + "\n",
    "csv": table(ROWS),
    "tsv": table(ROWS, "\t"),
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n\n") + "  \n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


def read(folder, suffix, content, **options):
    path = folder / f"in.{suffix}"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(InputFile(path, path.name, **options))


@pytest.mark.parametrize("suffix", CLEAN)
@pytest.mark.parametrize("form", SAVED)
def test_every_saved_form_gives_the_clean_rows(tmp_path, suffix, form):
    rows = read(tmp_path, suffix, SAVED[form](CLEAN[suffix]))
    assert [row.text for row in rows] == TEXTS
    assert [row.id for row in rows] == ([None] * 3 if suffix == "txt" else IDS)


@pytest.mark.parametrize(("suffix", "separator"), [("csv", ","), ("csv", ";"), ("csv", "\t"), ("tsv", "\t")])
@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        [("Survey, spring",), (), *ROWS],
        [("Survey", ""), ("", ""), *ROWS, ("", "")],
        [("Text",), *ROWS],
        [("ID", " PROMPT "), *ROWS[1:]],
        [(text, "", id) for id, text in ROWS],
    ],
)
def test_spreadsheet_habits(tmp_path, suffix, separator, rows):
    assert [(row.id, row.text) for row in read(tmp_path, suffix, table(rows, separator))] == ROWS[1:]


@pytest.mark.parametrize(
    ("content", "column"),
    [
        (table([("question",), *zip(TEXTS)]), None),
        (table([("text",), *zip(TEXTS)], ";"), None),
        (table([("text", "Body"), *ROWS[1:]]), "body"),
        ("sep=;\n" + table(ROWS, ";"), None),
    ],
)
def test_choosing_the_column(tmp_path, content, column):
    assert [row.text for row in read(tmp_path, "csv", content, column=column)] == TEXTS


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("csv", "a,b\n1,2\n", "line 1: no column is named prompt or text; choose one of 'a', 'b'"),
        ("csv", "prompt,text\n1,2\n", "line 1: more than one column"),
        ("csv", 'id,text\n1,ok\n2,"open\n3,more\n', "line 3: a quotation mark is not closed"),
        ("csv", "My title\n\nquestion\nWhy?\n", "line 1: this may be a title"),
        ("tsv", "id\nq1\n", "no column is named"),
        ("jsonl", '{"id": "q1"}', "no column is named"),
        ("csv", "word\napple\ntext\nzebra\n", "line 3: this may be the header or a row"),
        ("csv", "question\nWhy?\nImages, text, or sound?\nWhy, then, not?\n", "line 3: this may be"),
        ("csv", "id,text\n", "holds no rows"),
        ("csv", b"PK\x03\x04\x14\x00\x06\x00\x08\x00\x00\x00!\x00\xff", "not valid utf-8"),
        ("csv", "text\nZepsuł się\n".encode("cp1250"), "--encoding"),
        ("csv", CLEAN["csv"].encode("cp1252"), "--encoding"),
        ("csv", "It broke after one day.\nBoils fast.\n", "may be the header or the first text"),
        ("csv", "这个水壶很好用\n第二天就坏了\n", "may be the header or the first text"),
        ("txt", "review, stars\nFine, 4\nBad, 1\n", "set --input-format to csv, or to text"),
        ("txt", "", "holds no rows"),
        ("txt", "é\n".encode() + "é\n".encode("cp1252"), "--encoding"),
        ("txt", "こんにちは、世界\n".encode("shift_jis"), "--encoding"),
        ("csv", "id,text\n1,日本語のテキストです\n".encode("shift_jis"), "--encoding"),
        ("txt", b"one\0 two\nthree\n!", "holds a NUL"),
        ("txt", "ok\nПривет, мир\n".encode("cp1251"), "--encoding"),
        ("txt", "Hello\n".encode("utf-16")[:-1], "not valid utf-16"),
        ("txt", CLEAN["tsv"], "starts like a tsv file"),
        ("txt", "id,text\nq1,Zoë\n", "set --input-format to csv"),
        ("txt", "Survey\n\nID; Prompt\n1; Why?\n", "set --input-format to csv"),
        ("txt", "text\nWhy?\n", "set --input-format to csv"),
        ("txt", '{ "question": "Why?" }\n', "set --input-format to jsonl"),
        ("txt", '["one", "two"]', "set --input-format to jsonl"),
        ("txt", json.dumps([{"text": "a"}], indent=1), "set --input-format to jsonl"),
        ("json", json.dumps({"text": ["a"]}, indent=1), "one JSON object"),
        ("json", '[\n"a",\n"b" "c"]', "not valid JSON.*line 3"),
    ],
)
def test_an_ambiguous_or_broken_file_names_the_cause(tmp_path, suffix, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, suffix, content)


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("csv", "id,text\n1,a\n2,one, two\n3,c\n"),
        ("csv", "id,text,note\n1,a,\n2,one, two,\n3,c,\n"),
        ("csv", "id,text\n1,a\n2,\n3,c\n"),
        ("jsonl", '\n{"text": "a"}\n{"text": "b\n{"text": "c"}\n'),
        ("jsonl", '\n{"text": "a"}\n{"text": 5}\n"c"\n'),
    ],
)
def test_a_bad_row_is_reported_in_its_place(tmp_path, suffix, content):
    first, bad, last = read(tmp_path, suffix, content)
    assert (first.text, last.text, bad.text, bad.place) == ("a", "c", "", f"in.{suffix}, line 3")
    assert bad.problem


@given(
    st.lists(st.text('ab ,;|"\n\té', min_size=1).filter(str.strip), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["clean", "utf-16", "crlf"]),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, texts, separator, form):
    content = SAVED[form](table([("id", "text"), *enumerate(texts)], separator))
    assert [row.text for row in read(tmp_path_factory.getbasetemp(), "csv", content)] == texts


@given(st.binary(max_size=60) | st.text('text,;"\n{}:\t', max_size=40), st.sampled_from(list(CLEAN)))
def test_any_bytes_give_rows_or_an_input_error(tmp_path_factory, content, suffix):
    try:
        rows = read(tmp_path_factory.getbasetemp(), suffix, content)
    except InputError as error:
        assert f"in.{suffix}" in str(error)
    else:
        assert all(row.problem or row.text.strip() for row in rows)


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world", "Yes, please"],
        ["[1] A note", "{braces}"],
        ["Images, text, or sound?", "1,2"],
        ["text"],
        ["Explain", "SELECT id,text,x FROM t"],
        ["Hi", "text, image, or audio"],
        ['{"a": 1} means {x}'],
    ],
)
def test_plain_lines_are_not_taken_for_a_table(tmp_path, lines):
    assert [row.text for row in read(tmp_path, "txt", "\n".join(lines))] == lines


def test_an_array_of_texts(tmp_path):
    assert [row.text for row in read(tmp_path, "json", json.dumps(TEXTS))] == TEXTS


def test_a_named_encoding(tmp_path, caplog):
    content = "こんにちは、世界\n".encode("shift_jis")
    with pytest.raises(InputError):
        read(tmp_path, "txt", content)
    assert read(tmp_path, "txt", content, encoding="shift_jis")[0].text == "こんにちは、世界"
    assert not caplog.text


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\x1a\ufeff")), st.sampled_from(["utf-8", "utf-16"]))
def test_unicode_is_never_taken_for_another_encoding(tmp_path_factory, text, encoding):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_bytes(text.encode(encoding))
    assert read_text(path, "any.txt") == text


def test_an_empty_cell_keeps_its_place_and_a_blank_line_is_announced(tmp_path, caplog):
    rows = read(tmp_path, "csv", table([["text"], ["first"], [""], ["third"]]))
    assert [(row.text, row.problem) for row in rows] == [("first", None), ("", "its 'text' is empty"), ("third", None)]
    assert not caplog.text
    assert len(read(tmp_path, "csv", "text\nfirst\n\nthird\n")) == 2
    assert "in.csv, line 4: blank rows" in caplog.text


@pytest.mark.parametrize("suffix", ["txt", "csv", "jsonl"])
@pytest.mark.parametrize("replacement", [b"", b"\xff" * 99999, b"other\n" * 99999], ids=range(3))
def test_a_file_that_changes_gives_no_further_row(tmp_path, suffix, replacement):
    path = tmp_path / f"in.{suffix}"
    path.write_text(CLEAN[suffix] * 1000)
    rows = iter(InputFile(path, path.name))
    assert next(rows).text == TEXTS[0]
    path.write_bytes(replacement)
    with pytest.raises(InputError, match="changed while it was being read"):
        next(rows)

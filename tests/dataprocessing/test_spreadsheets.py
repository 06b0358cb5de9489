"""Templates, and tables that are written for spreadsheets."""

import csv
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataprocessing.files.inputs import InputFile
from dataprocessing.files.spreadsheets import write_table
from dataprocessing.files.template import Template

CELLS = st.text(" \t\r\n=+-@＝\"',;{}a1.é", max_size=6)


def written(path, rows, separator, read_with=None):
    write_table(path, rows, separator)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=read_with or separator))


@given(rows=st.lists(st.lists(CELLS, min_size=2, max_size=2), min_size=1), separator=st.sampled_from(",;\t"))
def test_cells_come_back_whole(tmp_path_factory, rows, separator):
    found = written(tmp_path_factory.getbasetemp() / "table.csv", rows, separator)
    for cell, original in zip(itertools.chain(*found), itertools.chain(*rows), strict=True):
        assert cell.replace("'", "") == original.replace("'", "")
        assert cell == original or set(original) & set("=+-@＝\t\r")


@pytest.mark.parametrize(
    "formula",
    [
        "=1+1",
        " =A1",
        "+1+1",
        "-2+3",
        "@SUM(1)",
        "-cmd|' /C calc'!A0",
        "＝1",
        "- SUM(1)",
        "- 1 &",
        "- cmd|a|b!A0",
        "+1234567+cmd|a!A0",
        "+1234567 -SUM(1)",
    ],
)
def test_no_formula_starts_a_cell_whatever_the_spreadsheet_splits_at(tmp_path, formula):
    rows = [["1", before + formula, "2"] for before in ("", "a,", "a;", "a\t", "a\n", "a\r\n", 'a;"', "5,-1;")]
    for separator, read_with in itertools.product(",;\t", repeat=2):
        cells = itertools.chain(*written(tmp_path / "table.csv", rows, separator, read_with))
        assert not [cell for cell in cells if cell.lstrip().startswith(formula.strip())]


def test_what_cannot_run_is_unchanged(tmp_path):
    phones = ["+44 20 7946 0958", "+1 (555) 010-4567", "+1-555-010-4567"]
    row = [*phones, "-5", "-1 234,50 €", "-3°C", "+1e-5", "-", "1;-2", "Hi; @you", "List:\n- one (1)\n- two", "a=b"]
    row += ["+44\xa020\xa07946\xa00958", "+49 30–1234567 (mobile)", "+1 (555) 010-4567 x89, +1 555 010 4568"]
    row += ["-1\u202f234,50\xa0€", "-5 ₹", "-$5.00", "Love it ;-)", '{"xs":[1,-2]}', "(51.5,-0.12)"]
    row += ['Pros:\n- **fast**\n- salt & pepper\n---\n- "quoted"']
    for separator in ",;\t":
        assert written(tmp_path / "table.csv", [row], separator) == [row]


@given(parts=st.lists(st.sampled_from(["{a}", "{b c}", "{{", "}}", "x", "\n"])), first=CELLS, second=CELLS)
def test_a_template_fills_as_pythons_would(parts, first, second):
    source, values = "".join([*parts, "{a}"]), {"a": first, "b c": second}
    template = Template(source)
    assert template.fill([values[name] for name in template.names]) == source.format(**values)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "Reviews\n\nStars; Text\n5; Très bien\n"),
        ("in.tsv", "text\tstars\r\nTrès bien\t5\r\n"),
        ("in.jsonl", json.dumps({"stars": 5, "text": "Très bien"})),
        ("in.json", json.dumps([{"Stars": "5", "text": "Très bien"}], indent=2)),
    ],
)
def test_a_template_reads_any_format(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    rows = InputFile(tmp_path / name, name, template=Template("{text} ({stars})"))
    assert [row.text for row in rows] == ["Très bien (5)"]


def test_a_row_that_spills_keeps_its_cells(tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n1,Fine\n2,Well, no\n")
    _, spilled = InputFile(tmp_path / "in.csv", "in.csv")
    assert (spilled.cells, "is a quote missing" in spilled.problem) == ({0: "2", 1: "Well, no"}, True)


def test_conversations_as_openai_has_them(tmp_path):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    rows = [{"messages": [{"role": "user", "content": content}]} for content in (parts, [{"type": "image_url"}])]
    (tmp_path / "in.json").write_text(json.dumps([*rows, rows[0] | {"tools": [{}]}]))
    text, image, tools = InputFile(tmp_path / "in.json", "in.json", conversations=True)
    assert text.messages == [{"role": "user", "content": "One\nTwo"}]
    assert ("not text" in image.problem, "has tools" in tools.problem) == (True, True)

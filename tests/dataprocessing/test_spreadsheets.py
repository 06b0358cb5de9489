"""Templates, and tables that are written for spreadsheets."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataprocessing.files.inputs import InputFile
from dataprocessing.files.spreadsheets import write_table
from dataprocessing.files.template import Template

CELLS = st.text(" \t\r\n=+-@＝\"',;{}a1.é", max_size=6)


def is_number(cell):
    return cell.strip(" ")[1:].replace(",", "").replace(".", "").isdecimal()


@given(rows=st.lists(st.lists(CELLS, min_size=2, max_size=2), min_size=1), separator=st.sampled_from(",;\t"))
def test_cells_come_back_whole_and_none_is_a_formula(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "table.csv"
    write_table(path, rows, separator)
    with path.open(encoding="utf-8-sig", newline="") as file:
        for written, row in zip(csv.reader(file, delimiter=separator), rows, strict=True):
            for cell, original in zip(written, row, strict=True):
                assert cell in (original, f"'{original}")
                assert not cell.strip().startswith(tuple("=+-@＝")) or is_number(cell)
                assert cell == original or not original[:1].isalnum()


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

"""A file job destroys nothing, exposes nothing, hides no cut, and resumes from every release's journal."""

import csv
import json
import os
import shutil
import stat

import numpy as np
import pytest

from tests.support import FIXTURES, journals
from tests.support.processes import records, run, start, wait_for

SCHEMA = {"type": "object", "properties": {"name": {"const": "a name that takes many tokens"}}, "required": ["name"]}


@pytest.fixture
def job(tiny_llama, tmp_path):
    (tmp_path / "in.csv").write_text("text,phone\nOne,+44 20 7946 0958\nTwo,x;=1+1\n")
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA))

    def job(output, *flags, status=0):
        usual = "--model", tiny_llama, "--input-file", "in.csv", "--max-new-tokens", 3
        return run("generate", *usual, "--output-file", output, *flags, status=status, cwd=tmp_path).stderr

    return job


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_cut_reply_shows_in_its_row_and_half_an_object_fails(job, tmp_path):
    job("free.csv")
    found = [(row["phone"], row["error"], row["finish_reason"]) for row in table(tmp_path / "free.csv")]
    assert found == [("+44 20 7946 0958", "", "length"), ("x;'=1+1", "", "length")]
    assert "2 of 2 items failed" in job("bound.csv", "--json-schema", "s.json", status=1)
    assert {(row["output"], "was cut" in row["error"]) for row in table(tmp_path / "bound.csv")} == {("", True)}


def test_a_run_in_which_every_row_fails_keeps_the_earlier_output(job, tmp_path):
    (tmp_path / "out.jsonl").write_text("good")
    assert "stays as it was" in job("out.jsonl", "--json-schema", "s.json", status=1)
    assert [path.read_text() for path in tmp_path.glob("out.*")] == ["good"]


def test_a_file_has_the_format_that_it_is_named_for(job, tmp_path):
    for name in ("o.parquet", "o.xlsx", "o.jsonl.gz", "o.npy"):
        assert "cannot be" in job(name, status=2)
    job("o.json")
    assert [each["index"] for each in json.loads((tmp_path / "o.json").read_text())] == [0, 1]


def test_no_file_that_is_read_is_replaced(job, tiny_llama, tmp_path):
    (tmp_path / "t.txt").write_text("{{ messages }}")
    (tmp_path / "link.json").symlink_to("s.json")
    (tmp_path / "model").symlink_to(tiny_llama)
    for output, *flags in (
        ("s.json", "--json-schema", "s.json"),
        ("link.json", "--json-schema", "s.json"),
        ("t.txt", "--chat-template", "t.txt"),
        ("new", "--save-cache", "new"),
        (tiny_llama / "config.json",),
        ("model/tokenizer.json",),
    ):
        assert "would replace the input" in job(output, *flags, status=2)
    with (tmp_path / "t.txt").open() as stdin:
        process = start("embed", "--output-file", "t.txt", stdin=stdin, cwd=tmp_path)
        assert b"standard input" in process.communicate()[1]
    assert (json.loads((tmp_path / "s.json").read_text()), (tmp_path / "t.txt").read_text()) == (
        SCHEMA,
        "{{ messages }}",
    )


def test_an_output_keeps_its_mode_and_its_link(job, tmp_path):
    (tmp_path / "real.jsonl").touch(0o640)
    (tmp_path / "link.jsonl").symlink_to("real.jsonl")
    job("link.jsonl", "--save-cache", "cache")
    assert (tmp_path / "link.jsonl").is_symlink()
    assert len(records((tmp_path / "real.jsonl").read_text())) == 2
    assert (mode(tmp_path / "real.jsonl"), mode(tmp_path / "cache")) == (0o640, 0o600)


def test_an_output_gets_the_group_of_a_shared_folder(job, tmp_path):
    groups = {50} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not groups:
        pytest.skip("needs a second group")
    os.chown(tmp_path, -1, min(groups))
    tmp_path.chmod(0o2775)
    job("new.jsonl")
    assert (tmp_path / "new.jsonl").stat().st_gid == min(groups)


def test_a_journal_is_private_and_outlives_sigterm(tiny_llama, tmp_path):
    (tmp_path / "in.txt").write_text("A row\n" * 100_000)
    journal, flags = tmp_path / "o.jsonl.partial", ("--input-file", "in.txt", "--output-file", "o.jsonl")
    process = start("generate", "--model", tiny_llama, "--max-new-tokens", 4, *flags, cwd=tmp_path)
    wait_for(lambda: journal.exists() and journal.stat().st_size > 1000)
    process.terminate()
    process.communicate()
    assert (process.returncode, mode(journal)) == (143, 0o600)


@pytest.mark.parametrize(
    "command", [pytest.param(each, marks=[pytest.mark.extra_compile] * (each == "classify")) for each in journals.JOBS]
)
def test_stored_journals_resume(tmp_path, command):
    """Never regenerate these. The two of format 1 are from the two releases that wrote it."""
    shutil.copy(journals.INPUT, tmp_path)

    def finish(name, *flags):
        files = "--input-file", journals.INPUT.name, "--output-file", name
        done = run(*journals.JOBS[command], *files, *flags, status=1, cwd=tmp_path)
        return done.stderr, records((tmp_path / name).read_text())

    _, expected = finish("fresh.jsonl")
    stored = sorted(FIXTURES.glob(f"journal-v*/{command}.jsonl.partial"))
    assert len(stored) == (2 if command == "classify" else 3)
    for journal in stored:
        shutil.copy(journal, tmp_path)
        assert "another input, model or options" in finish_refused(tmp_path, command)
        log, rows = finish(f"{command}.jsonl", "--resume")
        was_cut = command == "embed" and "v1" in journal.parent.name  # Its fourth row is done again.
        assert f"Resuming after {3 if was_cut else 5} rows" in log
        for row, fresh in zip(rows, expected, strict=True):
            for key in fresh.keys() - {"timing", "usage"}:
                is_number = key in ("embedding", "scores", "logprob", "perplexity")
                assert row[key] == (pytest.approx(fresh[key], rel=1e-3, abs=1e-4) if is_number else fresh[key])


def finish_refused(folder, command):
    files = "--input-file", journals.INPUT.name, "--output-file", f"{command}.jsonl", "--column", "id"
    return run(*journals.JOBS[command], *files, "--resume", status=1, cwd=folder).stderr


def test_long_texts_count_whole_or_are_marked(minilm, tmp_path):
    texts = ["Short.", "word " * 300 + "Żółw"]
    flags = "embed", "--text", texts[0], "--text", texts[1]
    assert np.array_equal([each["embedding"] for each in records(run(*flags).stdout)], minilm.embed(texts))
    assert [each.get("truncated") for each in records(run(*flags, "--truncate").stdout)] == [None, True]
    assert "item 1 was cut" in run(*flags, "--truncate", "--output-file", tmp_path / "o.npy").stderr


def test_a_code_page_is_named_and_never_guessed(minilm, tmp_path):
    (tmp_path / "in.csv").write_bytes("text\nZepsuł się\n".encode("cp1250"))
    assert "--encoding" in run("embed", "--input-file", "in.csv", status=1, cwd=tmp_path).stderr
    (row,) = records(run("embed", "--input-file", "in.csv", "--encoding", "cp1250", cwd=tmp_path).stdout)
    assert row["embedding"] == minilm.embed("Zepsuł się").tolist()

"""Files in, files out."""

import time

import numpy as np
import psutil
import pytest

from benchmarks.workloads import PROSE
from tests.support.processes import records, run, start, wait_for


def results(path):
    """Without what depends on the moment."""
    return [{k: v for k, v in each.items() if k not in ("timing", "usage")} for each in records(path.read_text())]


def test_a_failed_row_is_reported_in_place(model, tiny_llama, tmp_path):
    (tmp_path / "in.csv").write_text(f"Title\n\nId;Prompt\na;one\nb;{'x' * 2000}\nc;\nd;two\n", "utf-16")
    flags = "--input-file", "in.csv", "--output-file", "out.jsonl", "--max-new-tokens", 4
    assert "2 of 4 items failed" in run("generate", "--model", tiny_llama, *flags, status=1, cwd=tmp_path).stderr
    rows = results(tmp_path / "out.jsonl")
    assert [(row["index"], row["id"]) for row in rows] == list(enumerate("abcd"))
    assert [rows[0]["text"], rows[3]["text"]] == [
        each.text for each in model.generate(["one", "two"], max_new_tokens=4)
    ]
    assert [row["error"][:14] for row in rows[1:3]] == ["in.csv, line 5", "in.csv, line 6"]


def test_a_failed_row_of_an_array_is_nan(minilm, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "one"}\n{"text": null}\n{"text": "two"}\n')
    run("embed", "--input-file", "in.jsonl", "--output-file", "out.npy", status=1, cwd=tmp_path)
    vectors = np.load(tmp_path / "out.npy")
    assert np.isnan(vectors[1]).all()
    assert np.array_equal(vectors[::2], minilm.embed(["one", "two"]))


@pytest.mark.parametrize("command", ["generate", "score", "embed"])
def test_a_killed_run_resumes_to_the_same_results(model, tiny_llama, minilm, tmp_path, command):
    (tmp_path / "in.txt").write_text("".join(f"Row number {i}\n" for i in range(2000)))
    sampled = ["--temperature", 1, "--seed", 1, "--max-new-tokens", 8] * (command == "generate")
    flags = (
        command,
        *["--model", tiny_llama] * (command != "embed"),
        *sampled,
        "--input-file",
        "in.txt",
        "--output-file",
    )
    run(*flags, "alone.jsonl", cwd=tmp_path)

    journal, process = tmp_path / "out.jsonl.partial", start(*flags, "out.jsonl", cwd=tmp_path)
    wait_for(lambda: journal.exists() and journal.read_bytes().count(b"\n") > 300)
    process.kill()
    process.communicate()
    journal.write_bytes(journal.read_bytes()[:-7])
    assert not (tmp_path / "out.jsonl").exists()
    assert "--resume" in run(*flags, "out.jsonl", cwd=tmp_path, status=1).stderr
    assert "another input" in run(*flags, "out.jsonl", "--resume", "--max-length", 99, cwd=tmp_path, status=1).stderr
    assert "Resuming after" in run(*flags, "out.jsonl", "--resume", cwd=tmp_path).stderr
    assert results(tmp_path / "out.jsonl") == results(tmp_path / "alone.jsonl")
    assert [row["index"] for row in results(tmp_path / "out.jsonl")] == list(range(2000))


def test_a_prompt_file_is_one_prompt(model, tiny_llama, tmp_path):
    (tmp_path / "in.txt").write_bytes("é one\r\ntwo\r\n".encode("utf-8-sig"))
    (record,) = records(run("score", "--model", tiny_llama, "--prompt-file", tmp_path / "in.txt", "--json").stdout)
    assert record["logprob"] == model.score("é one\ntwo\n").logprob


def test_the_input_is_never_replaced(tmp_path):
    (tmp_path / "in.jsonl").write_text('"one"\n')
    run("embed", "--input-file", "in.jsonl", "--output-file", "./in.jsonl", status=2, cwd=tmp_path)
    assert (tmp_path / "in.jsonl").read_text() == '"one"\n'


def test_an_input_that_is_overwritten_leaves_no_finished_output(minilm, tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"This is the row with the number {i}\n" for i in range(3000)))
    journal = tmp_path / "out.jsonl.partial"
    process = start("embed", "--input-file", "in.txt", "--output-file", "out.jsonl", cwd=tmp_path)
    wait_for(lambda: journal.exists() and journal.stat().st_size > 1000)
    (tmp_path / "in.txt").write_text("Another text\n")
    assert b"in.txt changed while it was being read" in process.communicate()[1]
    assert (process.returncode, (tmp_path / "out.jsonl").exists()) == (1, False)


def test_a_piped_table_is_not_embedded_as_lines():
    assert "--input-format" in run("embed", "--input-file", "-", stdin="id,text\nq1,Zoë\n".encode(), status=1).stderr


def test_an_empty_cell_keeps_its_row_of_the_array(minilm, tmp_path):
    (tmp_path / "in.csv").write_text('text\nfirst\n""\nthird\n')
    run("embed", "--input-file", "in.csv", "--output-file", "out.npy", status=1, cwd=tmp_path)
    expected = np.insert(minilm.embed(["first", "third"]), 1, np.nan, axis=0)
    assert np.array_equal(np.load(tmp_path / "out.npy"), expected, equal_nan=True)


def test_a_huge_line_that_is_truncated_costs_what_fits_the_context(minilm, tmp_path):
    line = PROSE[:10000].replace("\n", " ")
    (tmp_path / "in.txt").write_text(line * 1000)
    process, peak = start("embed", "--truncate", "--input-file", "in.txt", "--output-file", "out.npy", cwd=tmp_path), 0
    watched = psutil.Process(process.pid)
    while process.poll() is None:
        peak = max(peak, watched.memory_info().rss)
        time.sleep(0.01)
    assert peak < 500 * 2**20
    assert np.array_equal(np.load(tmp_path / "out.npy"), minilm.embed([line], truncate=True))


def test_a_record_is_one_line_for_any_reader(tiny_llama):
    flags = "--model", tiny_llama, "--raw", "--echo", "--max-new-tokens", 0, "--json"
    (line,) = run("generate", *flags, "--prompt", "a\u2028b\x85").stdout.splitlines()
    assert records(line)[0]["text"] == "a\u2028b\x85"

"""`pipelines classify` and the route `/classify` give the library's results."""

import json

import pytest

import pipelines
from tests.support.checkpoints import tiny
from tests.support.processes import records, run, serving_here

TEXTS = ["A fine film.", "Dull, and long."]
PAIRS = [(TEXTS[0], "It is good."), (TEXTS[1], "It is bad.")]

pytestmark = pytest.mark.extra_compile


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    labels = {0: "no", 1: "maybe", 2: "yes"}
    return tiny(tmp_path_factory.mktemp("labels"), "bert", auto="AutoModelForSequenceClassification", id2label=labels)


@pytest.fixture(scope="module")
def classify(folder):
    return pipelines.load(folder).classify


def test_lines_in_and_labels_out(folder, classify):
    shown = run("classify", "--model", folder, stdin="\n".join(TEXTS).encode()).stdout
    assert shown.splitlines() == [f"{each.label}\t{each.scores[each.label]:.4f}" for each in classify(TEXTS)]


def test_a_pair_as_json(folder, classify):
    shown = run("classify", "--model", folder, "--text", PAIRS[0][0], "--pair", PAIRS[0][1], "--json").stdout
    expected = classify(PAIRS)[0]
    assert records(shown) == [{"index": 0, "label": expected.label, "scores": expected.scores}]


def test_pairs_from_a_file_with_a_bad_row(folder, classify, tmp_path):
    rows = ["id;text;claim", "a;{};{}".format(*PAIRS[0]), "b;No claim;", "c;{};{}".format(*PAIRS[1])]
    (tmp_path / "in.csv").write_text("\r\n".join(rows), "utf-8-sig")
    files = "--input-file", tmp_path / "in.csv", "--output-file", tmp_path / "out.jsonl"
    run("classify", "--model", folder, *files, "--pair-column", "claim", status=1)
    first, bad, last = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [(each["id"], each["scores"]) for each in (first, last)] == [
        (name, each.scores) for name, each in zip("ac", classify(PAIRS), strict=True)
    ]
    assert "line 3: its 'claim' is empty" in bad["error"]


@pytest.mark.parametrize("flags", [("--text=a", "--text=b", "--pair=c"), ("--text=a", "--pair-column=c")])
def test_pairs_that_do_not_line_up_are_refused(flags):
    assert "--pair" in run("classify", *flags, status=2).stderr


def test_the_route(folder, classify):
    with serving_here(folder) as server:
        for given, items in ((TEXTS[0], TEXTS[:1]), (TEXTS, TEXTS), ([*PAIRS, TEXTS[0]], [*PAIRS, TEXTS[0]])):
            _, body, _ = server.http("/classify", {"model": server.name, "input": given})
            assert body["labels"] == ["no", "maybe", "yes"]
            assert body["data"] == [
                {"index": i, "label": each.label, "probs": list(each.scores.values())}
                for i, each in enumerate(classify(items))
            ]
        assert server.http("/classify", {"input": "a" * 600, "truncate": True})[2]["X-Truncated-Inputs"] == "1"
        for body in ({"input": []}, {"input": [["a"]]}, {"input": "a" * 600, "truncate": False}):
            assert server.http("/classify", body)[0] == 400
        assert server.http("/classify", {"input": "a", "use_activation": False})[0] == 400
        assert server.http("/v1/embeddings", {"input": "a"})[0] == 200


def test_a_table_gets_a_column_of_labels(folder, classify, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    flags = "--input-file", "in.txt", "--template", "Film: {text}", "--output-file", "out.csv"
    run("classify", "-m", folder, *flags, cwd=tmp_path)
    expected = ['"{}","{}",""'.format(text, classify(f"Film: {text}").label) for text in TEXTS]
    assert (tmp_path / "out.csv").read_text("utf-8-sig").splitlines() == ['"text","output","error"', *expected]

"""From a table to the same table with a column of answers."""

import csv
import json

import pytest

import pipelines
from tests.support import SMOL, T5
from tests.support.adapters import adapter
from tests.support.processes import records, run, start, wait_for

QUESTION = "Is this review of a {product} positive or negative? {Review}"
REVIEWS = [
    ["id", "product", "review", "stars"],
    ["007", "théière", "I love it; it is perfect.", "+5"],
    ["2", "lamp", '=HYPERLINK("x") It broke\nat once, {product}.', "-1,5"],
    ["3", "", "", "@3"],
]


def table(path, separator=","):
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=separator))


@pytest.mark.parametrize(("separator", "encoding"), [(",", "utf-8"), (";", "cp1252")])
def test_reviews_get_labels(smol, tmp_path, separator, encoding):
    with (tmp_path / "in.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows(REVIEWS)
    flags = "--template", QUESTION, "--choice", "positive", "--choice", "negative", "--output-file", "out.csv"
    run("generate", "-m", SMOL, "--input-file", "in.csv", "--encoding", encoding, *flags, cwd=tmp_path, status=1)
    prompts = [QUESTION.format(product=product, Review=review) for _, product, review, _ in REVIEWS[1:3]]
    labels = [each.text for each in smol.generate(prompts, choice=["positive", "negative"])]
    assert set(labels) <= {"positive", "negative"}
    assert table(tmp_path / "out.csv", separator) == [
        [*REVIEWS[0], "output", "error", "finish_reason"],
        [*REVIEWS[1], labels[0], "", "stop"],
        ["2", "lamp", "'" + REVIEWS[2][2], "-1,5", labels[1], "", "stop"],
        ["3", "", "", "'@3", "", "in.csv, line 5: its 'product' is empty", ""],
    ]


def test_a_choice_is_the_models_own_and_exact(smol, model, parrot):
    for country, city in (("France", "Paris"), ("Japan", "Tokyo")):
        assert smol.generate(f"The capital of {country} is", raw=True, choice=[" Paris", " Tokyo"]).text == f" {city}"
    choices = ["é", 'say "x"\n', "a", "a\\b", "/[^]/"]
    assert {model.generate("Hi", choice=choices, temperature=50, seed=seed).text for seed in range(80)} == set(choices)
    with pytest.raises(pipelines.PipelinesError, match="before a choice was whole"):
        model.generate("Hi", choice=["much too long"], max_new_tokens=2)
    thought = pipelines.load(parrot).generate("Hi", choice=["It is", "No"])
    assert (thought.reasoning_content, thought.text) == ("Let me see.", "It is")
    translator = pipelines.load(T5)
    for english, german in (("Thank you.", "Vielen Dank."), ("Good morning.", "Guten Morgen.")):
        prompt = f"translate English to German: {english}"
        assert translator.generate(prompt, choice=["Vielen Dank.", "Guten Morgen."]).text == german


def test_conversations_with_an_adapter_and_a_second_round(model, tiny_llama, tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "é"}, {"role": "user", "content": "?"}]
    rows = [{"id": 1, "messages": turns}, {"messages": [{"role": "cat"}], "note": None}, {"messages": [5]}]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    folder = adapter(tiny_llama, tmp_path / "adapter")
    flags = "generate", "-m", tiny_llama, "--adapter", folder, "--max-new-tokens", 5, "--input-file"
    found = records(run(*flags, "in.jsonl", "--json", cwd=tmp_path, status=1).stdout)
    assert found[0]["token_ids"] == model.with_adapter(folder).generate(turns, max_new_tokens=5).token_ids
    assert ("role" in found[1]["error"], "not a list of messages" in found[2]["error"]) == (True, True)

    run(*flags, "in.jsonl", "--choice", "=1+1", "--output-file", "out.tsv", cwd=tmp_path, status=1)
    header, first, *_ = table(tmp_path / "out.tsv", "\t")
    assert (header, json.loads(first.pop(1))) == (["id", "messages", "note", "output", "error", "finish_reason"], turns)
    assert first == ["1", "", "'=1+1", "", "stop"]
    second = "--column", "messages", "--choice", "much too long", "--output-file", "again.csv"
    run(*flags, "out.tsv", *second, cwd=tmp_path, status=1)
    header, first, *_ = table(tmp_path / "again.csv")
    assert header[3:] == ["output", "error", "finish_reason", "output_2", "error_2", "finish_reason_2"]
    assert (first[6], "before a choice was whole" in first[7]) == ("", True)


def test_a_killed_run_resumes_to_the_same_table(tiny_llama, tmp_path):
    (tmp_path / "in.csv").write_text("n,word\n" + "".join(f"{i},w{i * i}\n" for i in range(1500)))
    flags = "generate", "-m", tiny_llama, "--input-file", "in.csv", "--choice", "a", "--choice", "b", "--template"
    run(*flags, "{word} {n}", "--output-file", "alone.csv", cwd=tmp_path)
    journal = tmp_path / "out.csv.partial"
    process = start(*flags, "{word} {n}", "--output-file", "out.csv", cwd=tmp_path)
    wait_for(lambda: journal.exists() and journal.read_bytes().count(b"\n") > 100)
    process.kill()
    process.communicate()
    assert not (tmp_path / "out.csv").exists()
    resume = "--output-file", "out.csv", "--resume"
    for changed in (["{n}"], ["{word} {n}", "--choice", "c"]):
        assert "another input" in run(*flags, *changed, *resume, cwd=tmp_path, status=1).stderr
    assert "Resuming after" in run(*flags, "{word} {n}", *resume, cwd=tmp_path).stderr
    assert (tmp_path / "out.csv").read_bytes() == (tmp_path / "alone.csv").read_bytes()
    assert {row[2] for row in table(tmp_path / "out.csv")[1:]} == {"a", "b"}


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--template", "{review} {reveiw}"], 1, "has {reveiw}, but the columns are 'id', 'review'"),
        (["--template", '{review} as {"a": 1}'], 1, "meant as it stands twice"),
        (["--template", "Classify"], 1, "names no column"),
        (["--template", "{review}", "--column", "review"], 2, "does not go with --column"),
        (["--output-file", "out.csv", "--logprobs", 1], 2, "needs an --output-file of JSON Lines"),
        (["--output-file", "out.csv", "--json"], 2, "--json does not go with a .csv"),
        (["--output-file", "out.xlsx"], 2, "name it .jsonl or .json or .csv"),
        (["--output-file", "in.csv"], 2, "would replace the input"),
        (["--prompt", "Hello", "world"], 2, "got 'world' beside --prompt"),
        (["--choice", "a", "--stop", "b"], 2, "--choice does not go with stop"),
    ],
)
def test_mistakes_are_found_before_a_model_loads(tmp_path, flags, status, message):
    (tmp_path / "in.csv").write_text("id,review\n1,Fine\n")
    done = run("generate", "-m", "./absent", "--input-file", "in.csv", *flags, cwd=tmp_path, status=status)
    assert message in done.stderr

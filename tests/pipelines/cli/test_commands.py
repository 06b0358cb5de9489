"""Each command, as a process."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys

import numpy as np
import pytest

import pipelines
from tests.support import GPT2, MINILM, SMOL, T5, reference
from tests.support.processes import records, run, start

SHORT = "--max-new-tokens", 6


class Terminal:
    def __init__(self, *arguments):
        self._ours, theirs = pty.openpty()
        self.process = start(*arguments, stdin=theirs, stdout=theirs, stderr=theirs, env={"NO_COLOR": ""})
        os.close(theirs)

    def type(self, text):
        os.write(self._ours, text.encode())

    def read_until(self, wanted):
        seen = b""
        while wanted.encode() not in seen:
            assert select.select([self._ours], [], [], 120)[0], seen
            seen += os.read(self._ours, 1)
        return seen.decode()


def test_text_goes_to_standard_output_and_figures_to_standard_error(smol):
    done = run("generate", "--model", SMOL, *SHORT, stdin=b"What is the capital of France?")
    assert done.stdout == smol.generate("What is the capital of France?", max_new_tokens=6).text + "\n"
    assert re.search(r"37 prompt tokens, 6 generated .* decode \d+ tokens/s", done.stderr)


def test_json_records(smol):
    prompts = "--prompt", "The capital of France is", "--prompt", "Hello world"
    flags = "--raw", "--echo", "--enable-echo", "--logprobs", 1, "--max-new-tokens", 2
    first, second = records(run("generate", "--model", SMOL, *prompts, *flags).stdout)
    assert first["timing"].keys() == {"first_token_s", "total_s"}
    assert (first["index"], first["text"], first["token_ids"]) == (0, "The capital of France is Paris.", [7042, 30])
    assert first["usage"] == {"prompt_tokens": 5, "completion_tokens": 2, "cached_tokens": 0}
    assert (second["index"], second["finish_reason"], second["logprobs"]["text_offset"][:3]) == (
        1,
        "length",
        [0, 5, 11],
    )
    ids = smol.tokenize("Hello world") + second["token_ids"]
    reference.assert_close(second["logprobs"]["token_logprobs"][1:], reference.logprobs(SMOL, ids))


def test_a_schema_and_a_snapshot(tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps({"enum": ["Paris", "Rome"]}))
    flags = "generate", "--model", SMOL, "--prompt", "Where?", "--json", "--json-schema", tmp_path / "schema.json"
    (cold,) = records(run(*flags, "--save-cache", tmp_path / "cache").stdout)
    (warm,) = records(run(*flags, "--load-cache", tmp_path / "cache").stdout)
    assert json.loads(cold["text"]) in ("Paris", "Rome")
    assert (warm["text"], warm["usage"]["cached_tokens"]) == (cold["text"], cold["usage"]["prompt_tokens"] - 1)


def test_an_encoder_decoder():
    source = "translate English to German: Good morning."
    assert run("generate", "--model", T5, "--prompt", source, "--num-beams", 2).stdout == "Guten Morgen.\n"
    (scored,) = records(run("score", "--model", T5, "--source", source, "--text", "Guten Morgen.", "--json").stdout)
    expected = reference.target_logprobs(T5, *map(reference.tokenizer(T5).encode, (source, "Guten Morgen.")))
    assert (scored["tokens"], scored["logprob"]) == (len(expected), pytest.approx(expected.sum(), abs=1e-3))


def test_score_prints_a_record_or_colours(gpt2):
    expected = reference.logprobs(GPT2, gpt2.tokenize("Hello there, world"))
    (record,) = records(run("score", "--model", GPT2, "--text", "Hello there, world", "--json").stdout)
    figures = {"index": 0, "tokens": 3, "logprob": expected.sum(), "perplexity": np.exp(-expected.mean())}
    assert record == pytest.approx(figures, rel=1e-3)
    terminal = Terminal("score", "--model", GPT2, "--text", "Hello \x1b[2J world")
    shown = terminal.read_until("perplexity")
    assert "\x1b[48;5;210m" in shown
    assert "\x1b[2J" not in shown
    assert terminal.process.wait() == 0


def test_embed(minilm, tmp_path):
    (record,) = records(run("embed", "--text", "Hello", "--json", "--pooling", "cls", "--no-normalize").stdout)
    assert record == {"index": 0, "embedding": minilm.embed("Hello", pooling="cls", normalize=False).tolist()}
    run("embed", "--output-file", tmp_path / "out.npy", stdin=b"one\ntwo\n")
    assert np.array_equal(np.load(tmp_path / "out.npy"), minilm.embed(["one", "two"]))


def test_chat_keeps_its_turns_and_says_when_they_leave(smol):
    questions = ["My name is Ada.", "What is my name?", *["Tell me more about it, at length."] * 3]
    done = run("chat", "--model", SMOL, "--max-length", 100, *SHORT, stdin="\n".join(questions).encode())
    turns = []
    for question in questions[:2]:
        turns.append({"role": "user", "content": question})
        turns.append({"role": "assistant", "content": smol.generate(turns, max_new_tokens=6).text})
    assert done.stdout.startswith(f"{turns[1]['content']}\n{turns[3]['content']}\n")
    assert "have left the context" in done.stderr


def test_old_turns_leave_a_full_context_in_large_steps(tiny_llama):
    """Each time that any leave, the whole context is computed again."""
    questions = "".join(f"Question {number}\n" for number in range(100))
    done = run("chat", "--model", tiny_llama, "--max-length", 640, *SHORT, stdin=questions.encode())
    dropped = [int(count) for count in re.findall(r"The (\d+) oldest messages", done.stderr)]
    assert 5 < len(dropped) < 20
    assert min(dropped) >= 10


def test_ctrl_c_stops_the_answer_but_not_the_chat():
    terminal = Terminal("chat", "--model", SMOL)
    terminal.read_until("> ")
    terminal.type("Write a very long story about a dragon.\n")
    terminal.read_until(" the ")
    terminal.process.send_signal(signal.SIGINT)
    terminal.read_until("[Stopped.]")
    terminal.type("/clear\nWhat is the capital of France?\n")
    terminal.read_until("Paris")
    terminal.type("/exit\n")
    assert terminal.process.wait(60) == 0


def test_a_pasted_paragraph_is_one_message(smol):
    terminal = Terminal("chat", "-m", SMOL, "--max-new-tokens", 12)
    terminal.read_until("\x1b[?2004h")  # Asks the terminal to mark pastes
    terminal.type("/help\r")
    terminal.read_until("Forget the conversation")
    terminal.read_until("\x1b[?2004h")
    terminal.type("\x1b[200~My name is Ada.\r\rWhat is my name?\x1b[201~\r/bye\r")
    terminal.read_until(smol.generate("My name is Ada.\n\nWhat is my name?", max_new_tokens=12).text)
    assert terminal.process.wait(60) == 0


def test_a_prompt_needs_no_flag(smol):
    assert (
        run("generate", "-m", SMOL, "Hi there", *SHORT).stdout
        == smol.generate("Hi there", max_new_tokens=6).text + "\n"
    )


@pytest.mark.parametrize(("ending", "status"), [("interrupt", 130), ("close", 141)])
def test_ctrl_c_and_a_closed_pipe_end_quietly(smol, ending, status):
    process = start("generate", "--model", SMOL, "--prompt", "Hi", "--ignore-eos")
    process.stdout.read(1)
    process.send_signal(signal.SIGINT) if ending == "interrupt" else process.stdout.close()
    assert (process.wait(60), process.stderr.read()) == (status, b"")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--model", "./no/such/folder"], 1, "neither a path that exists nor a hub id"),
        (["--model", MINILM], 1, "use `pipelines embed`"),
        (["--max-new-tokens", 1000000], 1, "1000000 more.*holds 1024"),
        (["--max-length", 2000], 1, "--max-length is 2000.*at most 1024"),
        (["--top-p", 2], 2, "--top-p must be a number from 0 to 1"),
        (["--devices", "tpu"], 2, "--devices must be"),
        (["--pad-to-multiple-of", 8], 1, "--pad-to-multiple-of applies only"),
        (["--load-cache", "missing"], 1, "missing"),
        (["--resume"], 2, "needs --output-file"),
        (["--raw", "--prompt", b"\xff".decode(errors="surrogateescape")], 1, "not valid Unicode"),
    ],
)
def test_a_mistake_gets_one_message(tiny_llama, flags, status, message):
    assert re.search(
        message, run("generate", "--model", tiny_llama, "--prompt", "Hi", *SHORT, *flags, status=status).stderr
    )


def test_help_imports_nothing_heavy():
    done = run("generate", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "Examples:" in done.stdout
    assert not re.search(r"\| +(numpy|max|fastapi|rich|huggingface_hub|ray)$", done.stderr, re.MULTILINE)


def test_version_list_and_completion():
    assert pipelines.__version__ in run("--version").stdout
    assert re.search(r"qwen3 +decoder.*q4_0", run("list").stdout, re.DOTALL)
    words = {"_PIPELINES_COMPLETE": "bash_complete", "COMP_WORDS": "pipelines generate --top-", "COMP_CWORD": "2"}
    script = os.path.join(os.path.dirname(sys.executable), "pipelines")
    assert subprocess.check_output([script], env=os.environ | words).split() == [b"plain,--top-k", b"plain,--top-p"]

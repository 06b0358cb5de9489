"""The real hub client, against a small hub on loopback."""

import hashlib
import json
import re
import shutil
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

import pipelines
from benchmarks.converter import convert
from benchmarks.gguf_writer import write_gguf
from pipelines.bundle import cache
from tests.support.adapters import adapter
from tests.support.checkpoints import copy_of, tiny
from tests.support.gguf_splits import split_gguf
from tests.support.packages import llama_cpp_tree
from tests.support.processes import records, run, start, wait_for

NAME = "owner/tiny"

pytestmark = pytest.mark.heavy


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.refusals and hub.refusals[0][0] in path:
            return self.answer(*hub.refusals.pop(0)[1:])
        if NAME not in path or hub.error:
            return self.answer(*hub.error or (401, "RepoNotFound"))
        route, _, rest = path.partition(NAME)[2].strip("/").partition("/")
        revision, _, name = rest.partition("/")
        commit = hub.refs.get(revision or "main", revision)
        if commit not in hub.folders:
            return self.answer(404, "RevisionNotFound")
        folder = hub.folders[commit]
        files = {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}
        if route == "resolve":
            hub.refs |= hub.later_refs
            if name in hub.withheld:
                return self.answer(404, "EntryNotFound")
            return self.answer(200, body=files[name], commit=commit, cut=hub.cuts and name == "model.safetensors")
        listed = [{"rfilename": key, "size": len(data)} for key, data in files.items()]
        if route == "tree":  # As on some mirrors.
            return self.answer(404)
        return self.answer(200, body=json.dumps({"id": NAME, "sha": commit, "siblings": listed}).encode())

    do_HEAD = do_GET

    def answer(self, status, code="", body=b"", commit="", cut=False):
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        headers |= {"Retry-After": "1", "X-Error-Message": "not from your region"} if status in (403, 429) else {}
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:1000] if cut else body)
            if cut:
                self.server.may_close.wait(60)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_llama, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.folders, server.refs = {"a" * 40: tiny_llama}, {"main": "a" * 40}
        server.requests, server.error, server.cuts = [], None, False
        server.later_refs, server.withheld, server.refusals = {}, set(), []
        server.may_close = threading.Event()
        server.may_close.set()
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hub")}
        server.env["HF_HUB_CACHE"] = str(tmp_path / "hub" / "hub")
        server.fresh = lambda: hashlib.sha1(str(tmp_path).encode() + bytes(len(server.folders))).hexdigest()
        yield server
        server.shutdown()


def publish(hub, folder):
    """Under a commit that no earlier test has cached."""
    commit = hub.fresh()
    hub.folders[commit], hub.refs["main"] = folder, commit
    return commit


def generate(hub, *flags, status=0, env=None):
    flags = "--model", NAME, "--prompt", "Hi", "--max-new-tokens", 6, "--json", *flags
    done = run("generate", *flags, status=status, env=hub.env | (env or {}))
    return done.stderr if status else records(done.stdout)[0]["token_ids"]


def answer_of(folder):
    return pipelines.load(folder).generate("Hi", max_new_tokens=6).token_ids


def test_revisions_and_cached_starts(hub, tiny_llama, tmp_path):
    old, newer = publish(hub, tiny_llama), tiny(tmp_path / "newer", seed=1)
    assert generate(hub) == answer_of(tiny_llama) != answer_of(newer)
    publish(hub, newer)
    hub.requests.clear()
    assert generate(hub) == generate(hub, env={"HF_HUB_OFFLINE": "1"}) == answer_of(tiny_llama)
    assert hub.requests == []
    assert generate(hub, "--force-download") == generate(hub) == answer_of(newer)
    assert generate(hub, "--revision", old) == answer_of(tiny_llama)
    hub.error = 503, ""  # What was downloaded is enough for a new build.
    assert generate(hub, "--quantization-encoding", "float32") == answer_of(newer)


def test_a_branch_that_moves_during_the_download(hub, tiny_llama, tmp_path):
    hub.later_refs = {"main": publish(hub, tiny(tmp_path / "newer", seed=1))}
    publish(hub, tiny_llama)
    assert generate(hub) == answer_of(tiny_llama)
    flags = "--model", NAME, "--prompt", "Hi", "--max-new-tokens", 1, "--quantization-encoding", "float32"
    assert "cannot be reached" not in run("generate", *flags, env=hub.env | {"HF_HUB_OFFLINE": "1"}).stderr


@pytest.mark.slow  # The hub client waits between its retries.
def test_an_interrupted_download_is_not_used(hub, tiny_llama):
    publish(hub, tiny_llama)
    hub.cuts = True
    assert "could not download" in generate(hub, status=1)
    assert "HF_HUB_OFFLINE" in generate(hub, status=1, env={"HF_HUB_OFFLINE": "1"})
    hub.cuts = False
    assert generate(hub) == answer_of(tiny_llama)


def test_a_cache_that_another_program_filled_is_not_taken_as_whole(hub, tiny_llama, tmp_path):
    commit, kept = publish(hub, tiny_llama), tmp_path / "hub" / "hub" / "models--owner--tiny"
    shutil.copytree(tiny_llama, kept / "snapshots" / commit)
    flags = "--model", NAME, "--revision", commit, "--prompt", "Hi", "--max-new-tokens", 1
    offline = hub.env | {"HF_HUB_OFFLINE": "1"}
    (kept / "snapshots" / commit / "generation_config.json").unlink()
    assert "never asked for generation_config.json" in run("generate", *flags, env=offline, status=1).stderr
    (kept / ".no_exist" / commit).mkdir(parents=True)
    (kept / ".no_exist" / commit / "generation_config.json").touch()
    run("generate", *flags, env=offline)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_download_that_is_ended_leaves_nothing_for_good(hub, tiny_llama, tmp_path, ending):
    def leftovers():
        return list(tmp_path.rglob("*.incomplete"))

    publish(hub, tiny_llama)
    hub.cuts = True
    hub.may_close.clear()
    process = start("pull", NAME, env=hub.env)
    wait_for(lambda: sum(path.endswith("model.safetensors") for path in hub.requests) > 1 and leftovers())
    process.send_signal(ending)
    process.communicate()
    assert bool(leftovers()) == (ending == signal.SIGKILL)
    hub.cuts = False
    hub.may_close.set()
    assert (generate(hub), leftovers()) == (answer_of(tiny_llama), [])


def test_a_429_is_waited_out_and_a_403_gives_its_cause(hub, tiny_llama):
    publish(hub, tiny_llama)
    for route in ("/api/", "/resolve/"):
        hub.refusals = [(route, 403)]
        assert "403: not from your region" in generate(hub, status=1)
    hub.refusals = [("/api/", 429), ("config.json", 429), ("model.safetensors", 429)]
    assert (generate(hub), hub.refusals) == (answer_of(tiny_llama), [])


def test_a_model_that_cannot_do_the_job_is_refused_from_its_config(hub, tiny_llama, tmp_path):
    publish(hub, tiny_llama)
    assert "needs an encoder" in run("classify", "--model", NAME, "--text", "a", env=hub.env, status=1).stderr
    for changes, message in (
        ({"model_type": "bert", "architectures": ["BertModel"]}, "has no sequence classification head"),
        ({"model_type": "bart", "architectures": ["BartForSequenceClassification"]}, "BartForSequenceClassification"),
    ):
        publish(hub, copy_of(tiny_llama, tmp_path / changes["model_type"], **changes))
        flags = "--model", NAME, "--text", "a", "--force-download"
        assert message in run("classify", *flags, env=hub.env, status=1).stderr
    assert not any(path.endswith(".safetensors") for path in hub.requests)


def test_a_gguf_file_in_a_repository(hub, tiny_llama, tmp_path):
    (tmp_path / "files").mkdir()
    write_gguf(tiny_llama, tmp_path / "files" / "tiny.gguf")
    publish(hub, tmp_path / "files")
    assert "--weight-path" in generate(hub, status=1)
    assert generate(hub, "--weight-path", "tiny.gguf") == answer_of(tiny_llama)


@pytest.fixture
def parts(hub, tiny_llama, tmp_path):
    """In a repository that has other GGUF files too, and a config."""
    folder = tmp_path / "files"
    write_gguf(tiny_llama, tmp_path / "whole.gguf")
    written = split_gguf(tmp_path / "whole.gguf", folder / "F32" / "tiny-F32.gguf", empty_first=True)
    for name in ("tiny-Q8_0.gguf", "mmproj-F32.gguf"):
        (folder / name).write_text(name)
    shutil.copy(tiny_llama / "config.json", folder)
    publish(hub, folder)
    return written


def downloaded(hub):
    return {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path}


def test_a_tag_brings_only_its_files_and_only_once(hub, parts, tiny_llama, tmp_path):
    expected, offline = answer_of(tiny_llama), {"HF_HUB_OFFLINE": "1"}
    assert generate(hub, "--model", f"{NAME}:F32") == expected
    assert downloaded(hub) == {part.name for part in parts}

    hub.requests.clear()
    flags = "--model", f"{NAME}:f32", "--output", tmp_path / "bundle"
    done = run("export", *flags, env=hub.env | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pipelines.checkpoints.source" in imported
    assert not imported & {"transformers", "gguf", "pipelines.checkpoints.hub"}
    assert answer_of(tmp_path / "bundle") == expected

    assert generate(hub, "--model", f"{NAME}:F32", "--quantization-encoding", "float32", env=offline) == expected
    assert generate(hub, "--weight-path", f"F32/{parts[2].name}", env=offline) == expected
    assert "HF_HUB_OFFLINE" in generate(hub, "--model", f"{NAME}:Q8_0", status=1, env=offline)
    assert hub.requests == []


@pytest.mark.slow
def test_a_tag_brings_its_mtp_file(hub, tmp_path):
    folder, files = tiny(tmp_path / "qwen", "qwen3_5_text", mtp_num_hidden_layers=1), tmp_path / "files"
    (files / "MTP").mkdir(parents=True)
    for name, flag in (("tiny-F32.gguf", "--no-mtp"), ("MTP/mtp-tiny-F32.gguf", "--mtp")):
        convert(llama_cpp_tree(), {folder: files / name}, flag=flag)
    publish(hub, files)
    model = "--model", f"{NAME}:F32"
    expected = generate(hub, *model, "--draft", "none")
    assert downloaded(hub) == {"tiny-F32.gguf"}

    hub.withheld = {"MTP/mtp-tiny-F32.gguf"}
    assert generate(hub, *model) == expected
    hub.requests.clear()
    assert generate(hub, *model) == expected
    assert hub.requests == []

    hub.withheld = set()
    publish(hub, folder)  # The draft comes from the model's commit, and leaves the model at that.
    assert generate(hub, *model, "--draft", "built-in") == expected
    assert downloaded(hub) == {"mtp-tiny-F32.gguf"}
    hub.requests.clear()
    assert generate(hub, *model) == generate(hub, *model, "--draft", "built-in") == expected
    assert hub.requests == []
    assert "qwen3_5_mtp" in {entry.manifest.family for entry in cache.entries_of(f"{NAME}:F32")}


def test_a_repository_of_gguf_files_is_refused_before_any_download(hub, parts):
    refusal = generate(hub, status=1)
    assert f"{NAME}:TAG" in refusal
    assert "Its tags are: F32, Q8_0" in refusal
    assert "it has: F32, Q8_0" in generate(hub, "--model", f"{NAME}:Q4_0", status=1)
    parts[1].unlink()
    assert f"has no file F32/{parts[1].name}" in generate(hub, "--model", f"{NAME}:F32", status=1)
    assert f"has no file F32/{parts[1].name}" in generate(hub, "--weight-path", f"F32/{parts[0].name}", status=1)
    assert downloaded(hub) == set()


def test_a_tag_is_looked_for_in_a_cache_that_another_program_filled(hub, tmp_path):
    snapshot = tmp_path / "hub" / "hub" / "models--owner--tiny" / "snapshots" / hub.fresh()
    snapshot.mkdir(parents=True)
    (snapshot / "tiny-Q8_0.gguf").write_text("damaged")
    flags, offline = ("--revision", snapshot.name, "--model"), {"HF_HUB_OFFLINE": "1"}
    assert "tiny-Q8_0.gguf is truncated" in generate(hub, *flags, f"{NAME}:Q8_0", status=1, env=offline)
    assert "HF_HUB_OFFLINE" in generate(hub, *flags, f"{NAME}:Q4_0", status=1, env=offline)


def test_each_refusal_has_its_remedy(hub, tiny_llama, tmp_path):
    assert "was not found" in generate(hub, "--model", "owner/tniy", status=1)
    assert "no revision 'v9'" in generate(hub, "--revision", "v9", status=1)
    assert "HF_HUB_OFFLINE" in generate(hub, status=1, env={"HF_HUB_OFFLINE": "1"})
    publish(hub, copy_of(tiny_llama, tmp_path / "invented", model_type="invented"))
    assert "these are: llama" in generate(hub, status=1)
    assert not any(path.endswith(".safetensors") for path in hub.requests)
    publish(hub, tiny_llama)
    hub.withheld = {"tokenizer.json"}
    assert "lists tokenizer.json" in generate(hub, status=1)
    hub.error = 403, "GatedRepo"
    assert "is gated" in generate(hub, "--force-download", status=1)


def test_what_is_pulled_is_listed_and_starts_without_the_hub(hub, tiny_llama, model):
    publish(hub, tiny_llama)
    done = run("pull", NAME, env=hub.env)
    assert (done.stdout, f"{NAME} is ready" in done.stderr) == ("", True)
    assert re.search(rf"built +{NAME}\n", run("list", env=hub.env).stdout)
    hub.requests.clear()
    assert (generate(hub), hub.requests) == (model.generate("Hi", max_new_tokens=6).token_ids, [])
    run("cache", "clear", "--model", NAME)
    assert re.search(rf"downloaded +{NAME}\n", run("list", env=hub.env).stdout)


def test_an_adapter_on_the_hub(hub, tiny_llama, model, tmp_path):
    folder = adapter(tiny_llama, tmp_path / "adapter")
    expected = model.with_adapter(folder).generate("Hi", max_new_tokens=6).token_ids
    publish(hub, folder)
    assert generate(hub) == expected != model.generate("Hi", max_new_tokens=6).token_ids
    hub.requests.clear()
    assert generate(hub) == generate(hub, "--model", tiny_llama, "--adapter", NAME) == expected
    assert hub.requests == []
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    hub.folders["b" * 40] = folder
    expected = model.with_adapter(folder).generate("Hi", max_new_tokens=6).token_ids
    assert generate(hub, "--revision", "b" * 40) == expected
    (template,) = (tmp_path / "hub").rglob("chat_template.jinja")
    template.unlink()  # As peft leaves the hub's cache
    assert generate(hub, "--revision", "b" * 40) == expected
    assert re.search(rf"adapter +{NAME}\n", run("list", env=hub.env).stdout)

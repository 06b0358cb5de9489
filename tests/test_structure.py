"""What keeps the code easy to extend. `make lint` holds the rules on layers and on private members."""

import graphlib
import inspect
import re
import shutil
import subprocess
import sys
import traceback
from collections import Counter
from pathlib import Path

import grimp

from pipelines.engine.scheduler import Scheduler
from pipelines.models.batcher import Batcher
from pipelines.models.cpu import Helpers
from pipelines.prompts.requests import RequestBuilder
from pipelines.runtime.hosted import HostedModel
from pipelines.serve import protocols
from tests.support import ROOT
from tests.support.processes import serving, serving_here

PACKAGES = ("pipelines", "architectures", "dataprocessing", "kvcache")
MIDDLEWARE = ("pipelines/serve/app.py", "pipelines/serve/http/guard.py", "pipelines/serve/http/request_log.py")
"""What a request passes before its route."""
DECLARATION = """    favourite: int | None = option(whole(0, 299), "The token that is always chosen.")\n"""
FIELD = "    favourite: int | None = None\n"
USE = "        if self._sampling.favourite is not None:\n            return self._sampling.favourite\n"
IN_PYTHON = """
import sys, pipelines
print(pipelines.load(sys.argv[1]).generate("a", max_new_tokens=2, favourite=3).text)
"""


def test_no_module_imports_itself_through_others():
    """Imports inside functions count, and those for type checking."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def insert_before(path, line, new):
    text = path.read_text()
    assert text.count(line) == 1
    path.write_text(text.replace(line, new + line))


def test_a_new_option_needs_only_its_declaration_and_its_use(model, tiny_llama, tmp_path, monkeypatch):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package)
    insert_before(tmp_path / "pipelines" / "options.py", "    seed: int", DECLARATION)
    insert_before(tmp_path / "pipelines" / "engine" / "sampling.py", "    seed: str", FIELD)
    insert_before(tmp_path / "pipelines" / "engine" / "sampling.py", "        logits = head.logits[row]", USE)
    monkeypatch.chdir(tmp_path)

    command = [
        "-m",
        "pipelines",
        "generate",
        "--model",
        tiny_llama,
        "--prompt=a",
        "--max-new-tokens=2",
        "--favourite=3",
    ]
    for arguments in (["-c", IN_PYTHON, tiny_llama], command):
        assert subprocess.check_output([sys.executable, *arguments], text=True) == "!!\n"
    with serving(tiny_llama) as server:
        assert server.complete("a", {"favourite": 3}, max_tokens=2).choices[0].text == "!!"
        assert server.chat("a", extra_body={"favourite": 3}, max_tokens=2).choices[0].message.content == "!!"
        _, refusal, _ = server.http("/v1/completions", {"prompt": "a", "favourite": 300})
        assert refusal["error"]["message"] == "favourite must be at most 299"


def test_no_folder_is_a_drawer():
    files = (path for package in PACKAGES for path in (ROOT / package).rglob("*") if path.suffix in (".py", ".mojo"))
    assert max(Counter(path.parent for path in files).values()) <= 20


def test_a_chat_request_makes_the_stops_that_the_docs_list(tiny_llama, monkeypatch):
    """A stop is a file that is on the stack as the request is built, submitted, scheduled, batched or executed."""
    stops = {}

    def note_stack(owner, name):
        original = getattr(owner, name)

        def noting(*arguments, **keywords):
            files = [Path(frame.filename) for frame in traceback.extract_stack()] + [Path(inspect.getfile(owner))]
            ours = [str(path.relative_to(ROOT)) for path in files if path.is_relative_to(ROOT / "pipelines")]
            stops.update(dict.fromkeys(path for path in ours if path not in MIDDLEWARE))
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, noting)

    with serving_here(tiny_llama) as server:
        note_stack(RequestBuilder, "_build")
        note_stack(HostedModel, "submit")
        note_stack(Scheduler, "schedule")
        note_stack(Batcher, "decoder_inputs")
        note_stack(Helpers, "execute")
        server.chat("a", max_tokens=1)
    section = (ROOT / "docs" / "architecture.md").read_text().partition("## One request")[2].partition("\n## ")[0]
    listed = re.findall(r"(?m)^\d+\. .*?\]\(\.\./(.*?)\)", section)
    assert sorted(stops) == sorted(listed) and len(stops) <= 10


PROTOCOL = """
import fastapi
from pipelines.engine.events import Text
from pipelines.serve.exchange import Exchange, Writer
from pipelines.serve.fields import ForModel, refuse
from pipelines.serve.http.errors import ERROR_FORMATS, ErrorFormat

router = fastapi.APIRouter()
ERROR_FORMATS["/ask"] = ErrorFormat(lambda error: {"trouble": str(error)})

class Question(ForModel):
    unsupported = refuse("loudly")
    text: str
    stream: bool = False

class Answer(Writer):
    media_type, text = "text/plain", ""

    def __init__(self, streams):
        self.streams = streams

    async def add(self, step):
        new = "".join(event.text for _, event in step if isinstance(event, Text))
        self.text += new
        return new.encode()

    def whole(self):
        return {"answer": self.text}

@router.post("/ask")
async def ask(body: Question, http: fastapi.Request):
    exchange, options = Exchange(http, body, "generate"), {"max_new_tokens": 9, "temperature": 0}
    making = (exchange.chat_request([{"role": "user", "content": text}], options) for text in [body.text])
    return await exchange.generate(await exchange.prepare(1, making), Answer(body.stream))
"""


def test_a_new_protocol_is_one_module(model, tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "asking.py").write_text(PROTOCOL)
    monkeypatch.setattr(protocols, "__path__", [*protocols.__path__, str(tmp_path)])
    expected = model.generate("Hi", max_new_tokens=9).text
    with serving_here(tiny_llama) as server:
        assert server.http("/ask", {"text": "Hi"})[1] == {"answer": expected}
        assert server.http("/ask", {"text": "Hi", "stream": True})[1] == expected
        assert server.http("/ask", {"text": "Hi", "loudly": True})[1] == {
            "trouble": "loudly is not supported; leave it out"
        }
        assert server.http("/ask", {})[:2] == (400, {"trouble": "text is missing"})

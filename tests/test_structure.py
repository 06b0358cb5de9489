"""What keeps the code easy to extend. `make lint` holds the rules on layers and on private members."""

import graphlib
import shutil
import subprocess
import sys

import grimp

from tests.support import ROOT
from tests.support.processes import serving

PACKAGES = ("pipelines", "architectures", "dataprocessing", "kvcache")
DECLARATION = """    favourite: int | None = option(Whole(0, 299), "The token that is always chosen.")\n"""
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
    insert_before(tmp_path / "pipelines" / "engine" / "sampling.py", "        sampling, logits = self.", USE)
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

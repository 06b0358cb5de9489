"""The public surface. fixtures/surface.txt loses a line only where users gain, with the step in CHANGELOG.md."""

import dataclasses
import inspect
import re
import subprocess
import sys

import click
import pytest

import pipelines
from pipelines.cli.main import main
from pipelines.options import GenerationOptions, LoadOptions
from tests.support import ROOT, SMOL
from tests.support.processes import serving


def call(name, function):
    yield f"python {name}"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self" and each.kind != each.VAR_KEYWORD:
            position = "" if each.kind == each.KEYWORD_ONLY else f"{place}:"
            yield f"python {name} {position}{each.name}{'' if each.default is each.empty else f'={each.default!r}'}"


def python_names():
    for name in pipelines.__all__:
        value = getattr(pipelines, name)
        if inspect.isfunction(value):
            yield from call(name, value)
            continue
        yield f"python {name}"
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        yield from (f"python {name}.{field.name}" for field in fields)
        owners = [owner for owner in value.__mro__ if owner.__module__.startswith("pipelines")]
        for key, member in (item for owner in owners for item in vars(owner).items()):
            if not key.startswith("_"):
                yield from call(f"{name}.{key}", member) if callable(member) else [f"python {name}.{key}"]
    for kind, options in (("load", LoadOptions), ("generate", GenerationOptions)):
        yield from (f"option {kind} {field.name}" for field in dataclasses.fields(options))


def flags(command, words=()):
    yield from (
        " ".join(["command", *words, flag]) for each in command.params for flag in each.opts + each.secondary_opts
    )
    for name, child in command.commands.items() if isinstance(command, click.Group) else ():
        yield " ".join(["command", *words, name])
        yield from flags(child, (*words, name))


def routes(spec):
    for path, methods in spec["paths"].items():
        for method, described in methods.items():
            yield f"route {method.upper()} {path}"
            if body := described.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
                yield from (
                    f"route {method.upper()} {path} {key}"
                    for key in spec["components"]["schemas"][schema]["properties"]
                )


@pytest.fixture(scope="module")
def surface(tiny_llama):
    with serving(tiny_llama) as server:
        return {*python_names(), *flags(main), *routes(server.http("/openapi.json")[1])}


def test_the_surface_is_pinned(surface):
    assert surface == set((ROOT / "tests" / "fixtures" / "surface.txt").read_text().splitlines())


def test_the_docs_name_all_of_it(surface):
    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    names = {re.sub(r"^\d+:|^\w+\.|=.*", "", line.split(" ", 3)[-1].split("=")[0].split()[-1]) for line in surface}
    assert {name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", docs)} == set()


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_runs_when_installed_elsewhere_without_torch(smol, tiny_llama, model, tmp_path, origin):
    from benchmarks.gguf_writer import write_gguf

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    if origin == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "-c", ROOT / "constraints.txt", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    assert not re.search(r"^(torch|ray) ", run("env/bin/pip", "list"), re.MULTILINE)
    write_gguf(tiny_llama, tmp_path / "tiny.gguf")
    generate = "env", "PIPELINES_CACHE_DIR=cache", "env/bin/pipelines", "generate", "--prompt=Hi", "--max-new-tokens=5"
    assert run(*generate, "--model", SMOL) == smol.generate("Hi", max_new_tokens=5).text + "\n"
    assert str(model.generate("Hi", max_new_tokens=5).token_ids).replace(" ", "") in run(
        *generate, "--model=tiny.gguf", "--json"
    )

import os

import hypothesis
import pytest

import pipelines
from tests.support import CACHE, GPT2, GRANITE, MINILM, SMOL

os.environ["PIPELINES_CACHE_DIR"] = str(CACHE / "bundles")
os.environ["MODULAR_CACHE_DIR"] = str(CACHE / "max")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.pop("PIPELINES_API_KEY", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each command that a test starts compiles our source again.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support.reference", "tests.support.processes")


@pytest.fixture(scope="session", autouse=True)
def forget_temporary_checkpoints(tmp_path_factory):
    """Their graphs stay in the cache for the next run; their weights would only pile up."""
    yield
    from pipelines.bundle import cache

    for entry in cache.entries():
        manifest = entry.manifest
        if manifest and manifest.contents and manifest.source.startswith(str(tmp_path_factory.getbasetemp())):
            cache.remove(entry)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.checkpoints import tiny

    return tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def parrot(tiny_llama, tmp_path_factory):
    """A checkpoint that always thinks and answers the same."""
    from tests.support.agents import saying

    words = ["<think>", "Let me see.", "</think>", "It is", " so."]
    return saying(tiny_llama, tmp_path_factory.mktemp("parrot") / "model", words)


@pytest.fixture(scope="session")
def smol():
    return pipelines.load(SMOL)


@pytest.fixture(scope="session")
def granite():
    return pipelines.load(GRANITE, draft="none", max_length=4096)


@pytest.fixture(scope="session")
def gpt2():
    return pipelines.load(GPT2)


@pytest.fixture(scope="session")
def minilm():
    return pipelines.load(MINILM)


@pytest.fixture
def model(tiny_llama):
    return pipelines.load(tiny_llama)


@pytest.fixture
def usual_costs(monkeypatch):
    """By the clock, no draft pays for a tiny model, and tests would differ from run to run."""
    monkeypatch.setattr("pipelines.engine.speculative.estimates.PassCosts.note_model", lambda *_: None)

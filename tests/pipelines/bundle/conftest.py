import shutil

import pytest

import pipelines


@pytest.fixture(scope="session")
def exported(tiny_llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "bundle"
    pipelines.export(tiny_llama, path)
    return path


@pytest.fixture
def bundle(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "bundle")


@pytest.fixture
def compiles(exported, tmp_path, monkeypatch):
    """Empties the cache, and lists each compilation, which only copies the tiny model's graphs."""
    plans = []

    def compile_plan(plan, gpu_target, output):
        plans.append(plan)
        shutil.copyfile(exported / "model.mef", output)

    monkeypatch.setenv("PIPELINES_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("pipelines.bundle.compiler.compile_plan", compile_plan)
    return plans

"""Downloads a checkpoint for other programs to read. The tests use it too."""

from pathlib import Path

from pipelines.checkpoints.hub import Repository
from pipelines.checkpoints.source import Source


def checkpoint_folder(name: str) -> Path:
    """For a hub model whose weights are one file."""
    repository = Repository(Source.parse(name, None, []))
    repository.fetch_description()
    repository.fetch(["model.safetensors"])
    return repository.folder

"""The jobs whose journals are in the fixtures. Each was interrupted before its last row."""

from tests.support import FIXTURES

INPUT = FIXTURES / "journal-input.csv"
_LLAMA = "--model", FIXTURES / "bundle-v1"
JOBS = {
    "generate": ("generate", *_LLAMA, "--max-new-tokens", 5, "--temperature", 0.5, "--seed", 3, "--stop", "zz"),
    "score": ("score", *_LLAMA, "--stride", 7),
    "embed": ("embed", "--dimensions", 4),
    "classify": ("classify", "--model", FIXTURES / "bundle-v4-classifier"),
}

"""How far an engine's results are from those of transformers in float32."""

import hashlib
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from benchmarks import SMOL, STORE
from benchmarks import workloads as work

WINDOW = 512
SCORED = slice(WINDOW // 2 + 1, WINDOW)
"""The tokens of the prose that are compared: those that `llama-perplexity` scores."""
SIZES = ("135M", "1.7B")
"""Of SmolLM2. Other decoders are only timed."""
_LEAST_LOGPROB = -13


def shown(error: float) -> str:
    return f"{error:.0f}" if error >= 0.95 else f"{error:.0e}".replace("e-0", "e-")


def prose_ids(size: str) -> list[int]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(SMOL.format(size), "tokenizer.json")).encode(work.PROSE).ids[:WINDOW]


def of_logprobs(size: str, logprobs: Sequence[float] | np.ndarray) -> float:
    """The mean, over the `SCORED` tokens but the least likely: `llama-perplexity` does not tell theirs."""
    expected = _reference(SMOL.format(size))
    return float(np.abs(logprobs - expected)[expected > _LEAST_LOGPROB].mean())


def of_encoder(name: str, results: ArrayLike) -> float:
    """The largest, over the numbers of all texts' unit vectors, or over their scores."""
    return float(np.abs(results - _reference(name)).max())


def _reference(name: str) -> np.ndarray:
    """From a process of its own, so that torch's threads and memory stay out of the one that is timed."""
    inputs = repr((name, work.PROSE, work.QUERY, work.TEXT_COUNTS, SCORED))
    path = STORE / f"reference-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.npy"
    if not path.exists():
        subprocess.run([sys.executable, "-m", __name__, name, path], check=True)
    return np.load(path)


def reference_logprobs(name: str, texts: Sequence[list[int]]) -> np.ndarray:
    """Of each token but the first, in texts of one length."""
    import torch
    from transformers import AutoModelForCausalLM

    model, rows = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), []
    with torch.no_grad():
        for ids in map(torch.tensor, texts):
            rows.append(-torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none"))
    return np.array(rows)


def _compute(name: str) -> np.ndarray:
    from benchmarks import encoders

    if name in work.TEXT_COUNTS:
        return encoders.with_sentence_transformers(name)(16)
    (logprobs,) = reference_logprobs(name, [prose_ids(SIZES[0])])
    return logprobs[SCORED.start - 1 :]


if __name__ == "__main__":
    np.save(Path(sys.argv[2]), _compute(sys.argv[1]))

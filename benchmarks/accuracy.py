"""Perplexity under quantization, beside llama.cpp's on the same text and in the same windows."""

import math
from pathlib import Path

import pipelines
from benchmarks import SMOL, STORE, llama_cpp
from benchmarks.workloads import PROSE

_CONTEXT = 512
# Only the 1.7B model's sizes admit the K types. It is slower, so it reads less.
_CASES = (("135M", "Q8_0", 16), ("135M", "Q4_0", 16), ("135M", "Q4_K_M", 16), ("1.7B", "Q4_K_M", 6))


def _perplexity(model: str | Path, chunks: int, encoding: str | None = None) -> float:
    """llama-perplexity scores what follows the middle of each window."""
    loaded = pipelines.load(model, quantization_encoding=encoding)
    ids = loaded.tokenize(PROSE)
    windows = [ids[i * _CONTEXT : (i + 1) * _CONTEXT] for i in range(chunks)]
    scored = loaded.generate(windows, max_new_tokens=0, echo=True, logprobs=0)
    values = [value for each in scored for value in each.logprobs.token_logprobs[_CONTEXT // 2 + 1 :]]
    return math.exp(-sum(values) / len(values))


def report() -> None:
    text = STORE / "prose.txt"
    text.write_text(PROSE)
    print("| File | llama.cpp | Ours, same file | Ours, own encoding |\n|---|--:|--:|--:|")
    for size, kind, chunks in _CASES:
        file = llama_cpp.model_file(size, kind)
        theirs = llama_cpp.perplexity(file, text, _CONTEXT, chunks)
        found = [_perplexity(file, chunks)]
        if "_K" not in kind:
            found.append(_perplexity(SMOL.format(size), chunks, kind.lower()))
        cells = [f"{each:.3f} ({each / theirs - 1:+.2%})" for each in found]
        print(f"| {size} {kind} | {theirs:.3f} | {' | '.join([*cells, ''][:2])} |", flush=True)

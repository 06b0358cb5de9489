"""Perplexity under quantization, beside llama.cpp's on the same text and in the same windows."""

import math
from pathlib import Path

import pipelines
from benchmarks import GRANITE, SMOL, STORE, llama_cpp
from benchmarks.workloads import PROSE
from kvcache.types import CACHE_TYPES
from pipelines.bundle.resolve import resolve
from pipelines.options import ENCODINGS, LoadOptions

_CONTEXT = 512
_KINDS = {
    "135M": ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "MXFP4", "Q4_K_M"),
    "1.7B": ("Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "IQ4_XS"),
    "Experts": ("Q4_K_M",),
}
"""Of the dense models, only the 1.7B one's sizes admit the types with blocks of 256."""
_WINDOWS = {"135M": 16, "1.7B": 6, "Experts": 6}


def _perplexity(model: str | Path, chunks: int, context: int = _CONTEXT, **options: str) -> float:
    """llama-perplexity scores what follows the middle of each window."""
    loaded = pipelines.load(model, draft="none", **options)
    ids = loaded.tokenize(PROSE)
    windows = [ids[i * context : (i + 1) * context] for i in range(chunks)]
    scored = loaded.generate(windows, max_new_tokens=0, echo=True, logprobs=0)
    values = [value for each in scored for value in each.logprobs.token_logprobs[context // 2 + 1 :]]
    return math.exp(-sum(values) / len(values))


def _packed_size(file: Path) -> int:
    return resolve(str(file), LoadOptions()).weight_bytes


def report() -> None:
    text = STORE / "prose.txt"
    text.write_text(PROSE)
    print(
        "| File | Our weights over the file | llama.cpp | Ours, same file | Ours, own encoding |\n|---|--:|--:|--:|--:|"
    )
    for size, kind in ((size, kind) for size, kinds in _KINDS.items() for kind in kinds):
        file, chunks = llama_cpp.model_file(size, kind), _WINDOWS[size]
        theirs = llama_cpp.perplexity(file, text, _CONTEXT, chunks)
        found = [_perplexity(file, chunks)]
        if kind.lower() in ENCODINGS:
            found.append(_perplexity(SMOL.format(size), chunks, quantization_encoding=kind.lower()))
        cells = [f"{each:.3f} ({each / theirs - 1:+.2%})" for each in found]
        growth = _packed_size(file) / file.stat().st_size
        print(f"| {size} {kind} | {growth:.2f} | {theirs:.3f} | {' | '.join([*cells, ''][:2])} |", flush=True)


def report_caches() -> None:
    """What each type of the KV cache costs, in longer windows."""
    print(f"| Model | {' | '.join(CACHE_TYPES)} |\n|---|{'--:|' * len(CACHE_TYPES)}")
    for name, model in (("135M", SMOL.format("135M")), ("Granite", GRANITE)):
        exact, *others = (_perplexity(model, 3, context=2048, kv_cache_dtype=each) for each in CACHE_TYPES)
        cells = [f"{each:.4f} ({each / exact - 1:+.3%})" for each in others]
        print(f"| {name} | {exact:.4f} | {' | '.join(cells)} |", flush=True)

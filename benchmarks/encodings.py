"""What each encoding and each type of cache costs in error, beside transformers in float32."""

from collections.abc import Sequence

import numpy as np

import pipelines
from benchmarks import GRANITE, SMOL, errors, ours
from benchmarks import workloads as work

_DECODERS = {"135M": SMOL.format("135M"), "Granite": GRANITE}
_ENCODERS = {"MiniLM": work.MINILM, "Reranker": work.RERANKER, "ModernBERT": work.MODERNBERT}
_ROWS = (
    *(("float32", cache) for cache in ("float32", "float16", "int16", "q8_0")),
    *((weights, "auto") for weights in ("int16", "q8_0", "q4_0")),
)
"""The weights' type, and the cache's."""
_TOKENS = 4000


def _decoder_cells(name: str) -> list[str]:
    tokenize = pipelines.load(name, draft="none").tokenize
    texts = [tokenize(text)[:_TOKENS] for text in work.long_texts().values()]
    expected, cells = errors.reference_logprobs(name, texts), []
    for weights, cache in _ROWS:
        encoding = "auto" if weights == "float32" else weights  # Widening the stored floats would change nothing.
        model = pipelines.load(name, quantization_encoding=encoding, kv_cache_dtype=cache, draft="none")
        scored = model.generate(texts, max_new_tokens=0, echo=True, logprobs=0)
        error = np.abs([each.logprobs.token_logprobs[1:] for each in scored] - expected)
        cells.append(f"{errors.shown(error.mean())} / {errors.shown(error.max())}")
    return cells


def _encoder_cells(name: str) -> list[str]:
    return [errors.shown(ours.encode(name, weights, cache).error()) for weights, cache in _ROWS]


def _print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |")


def report() -> None:
    columns = [*map(_decoder_cells, _DECODERS.values()), *map(_encoder_cells, _ENCODERS.values())]
    _print_row(["Weights", "Cache", *_DECODERS, *_ENCODERS])
    print("|---|---|" + "--:|" * len(columns))
    for row, *cells in zip(_ROWS, *columns, strict=True):
        _print_row([*row, *cells])

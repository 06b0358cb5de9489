"""`pipelines embed`"""

import time
from collections.abc import Iterator
from typing import Any

import click

from pipelines.cli import flags as shared
from pipelines.cli.batch import Batch, Record, requests_for
from pipelines.cli.flags import flag, flags, option_flags, take
from pipelines.cli.loading import load_embedder
from pipelines.cli.terminal import note
from pipelines.options import DEFAULT_EMBEDDING_MODEL, EmbeddingOptions, LoadOptions


@click.command("embed")
@flags(
    flag("--text", str, "Repeatable.", multiple=True),
    *shared.FILES,
    *option_flags(EmbeddingOptions, "embed"),
    *shared.MODEL,
)
def command(model: str | None, text: tuple[str, ...], **given: Any) -> None:
    """Turns texts into vectors, as JSON Lines; or as one array, if --output-file ends in .npy.

    \b
    Examples:
      pipelines embed --text "A first text" --text "A second"
      pipelines embed --input-file texts.csv --output-file vectors.npy
    """
    loading, options = take(LoadOptions, given), take(EmbeddingOptions, given)
    with Batch(given, text, "--text", lines_from_stdin=True) as batch:
        batch.as_json = True
        batch.open(arrays=True)
        if model is None and loading.serialized_model_path is None:
            model = DEFAULT_EMBEDDING_MODEL
        hosted = load_embedder(model, loading)
        from pipelines.engine.request import PoolingRequest
        from pipelines.runtime.replies import finished

        make, width = hosted.builder.for_embedding(options)
        began, embedded, cuts = time.perf_counter(), 0, 0

        def count_and_make(text: str) -> PoolingRequest:
            nonlocal embedded, cuts
            request = make(text)
            embedded += 1
            cuts += request.truncated
            return request

        def process(texts: Iterator[str | Exception]) -> Iterator[Record | Exception]:
            for reply in finished(hosted, requests_for(texts, count_and_make)):
                if isinstance(reply, Exception):
                    yield reply
                else:
                    assert reply.vector is not None
                    yield {"embedding": reply.vector.tolist()}

        manifest = hosted.model.bundle.weights.manifest
        identity = ("embed", manifest.contents, manifest.encoding, hosted.model.max_length, options)
        failures = batch.run(process, print, identity, width)
        hosted.builder.warn_of_cuts(cuts)
        seconds = time.perf_counter() - began
        note(f"{embedded} texts in {seconds:.2f} s: {embedded / seconds:.0f} texts/s")
        batch.conclude(failures)

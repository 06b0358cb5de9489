"""`pipelines embed`"""

import itertools
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from pipelines.cli import flags as shared
from pipelines.cli.batch import Batch, Record
from pipelines.cli.flags import flag, flags, take
from pipelines.cli.terminal import note
from pipelines.errors import PipelinesError
from pipelines.options import DEFAULT_EMBEDDING_MODEL, POOLINGS, LoadOptions

if TYPE_CHECKING:
    from pipelines.library.embedder import Task

_GROUP = 256
"""Texts held at once."""


@click.command("embed")
@flags(
    flag("--text", str, "Repeatable.", multiple=True),
    *shared.FILES,
    flag("--pooling", click.Choice(POOLINGS), "[default: the model's; else cls]"),
    flag(
        "--normalize/--no-normalize", bool, "Scale each vector to length 1. [default: as the model does]", default=None
    ),
    flag("--prompt-name", str, "Put one of the model's named prompts, such as query, before each text."),
    flag("--dimensions", int, "Keep only the first values of each vector."),
    flag("--no-truncate", bool, "Refuse an over-long text, rather than cut it."),
    *shared.MODEL,
)
def command(model: str | None, text: tuple[str, ...], no_truncate: bool, **given: Any) -> None:
    """Turns texts into vectors, as JSON Lines; or as one array, if --output-file ends in .npy.

    \b
    Examples:
      pipelines embed --text "A first text" --text "A second"
      pipelines embed --input-file texts.csv --output-file vectors.npy
    """
    loading = take(LoadOptions, given)
    with Batch(given, text, "--text", lines_from_stdin=True) as batch:
        batch.as_json = True
        batch.open(arrays=True)
        if model is None and loading.serialized_model_path is None:
            model = DEFAULT_EMBEDDING_MODEL
        embedder = shared.load_embedding_model(model, loading)._embedder
        make, width = embedder.embedding_tasks(truncate=not no_truncate, **given)
        began, embedded, cuts = time.perf_counter(), 0, 0

        def prepare(text: str | Exception) -> "Task | Exception":
            try:
                return text if isinstance(text, Exception) else make(text)
            except PipelinesError as error:
                return error

        def process(texts: Iterator[str | Exception]) -> Iterator[Record | Exception]:
            nonlocal embedded, cuts
            while group := [prepare(each) for each in itertools.islice(texts, _GROUP)]:
                tasks = [each for each in group if not isinstance(each, Exception)]
                embedded, cuts = embedded + len(tasks), cuts + sum(task.truncated for task in tasks)
                vectors = iter(embedder.run(tasks))
                for each in group:
                    yield each if isinstance(each, Exception) else {"embedding": next(vectors).tolist()}

        manifest = embedder.model.bundle.weights.manifest
        identity = (
            "embed",
            manifest.contents,
            manifest.encoding,
            embedder.model.max_length,
            no_truncate,
            sorted(given.items()),
        )
        failures = batch.run(process, print, identity, width)
        embedder.warn_of_cuts(cuts)
        seconds = time.perf_counter() - began
        note(f"{embedded} texts in {seconds:.2f} s: {embedded / seconds:.0f} texts/s")
        batch.conclude(failures)

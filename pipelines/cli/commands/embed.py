"""`pipelines embed`"""

from typing import Any

import click

from pipelines.cli import flags as shared
from pipelines.cli.file_jobs.identity import Identity
from pipelines.cli.file_jobs.job import FileJob
from pipelines.cli.file_jobs.pooled import run_pooled
from pipelines.cli.flags import flag, flags, option_flags, take
from pipelines.cli.loading import load_model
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
    with FileJob(given, text, "--text", lines_from_stdin=True) as job:
        job.as_json = True
        job.open(arrays=True)
        if model is None and loading.serialized_model_path is None:
            model = DEFAULT_EMBEDDING_MODEL
        hosted = load_model(model, loading, "embed")
        make, width = hosted.pooling_builder.for_embedding(options)
        run_pooled(job, Identity("embed", hosted, options), make, lambda vector: {"embedding": vector}, width=width)

"""`pipelines classify`"""

from typing import Any

import click

from pipelines.cli import flags as shared
from pipelines.cli.file_jobs.identity import Identity
from pipelines.cli.file_jobs.job import FileJob, Record
from pipelines.cli.file_jobs.pooled import run_pooled
from pipelines.cli.flags import flag, flags, option_flags, take
from pipelines.cli.loading import load_model
from pipelines.cli.terminal import printable, write
from pipelines.options import DEFAULT_CLASSIFIER, ClassifyOptions, LoadOptions


@click.command("classify")
@flags(
    flag("--text", str, "Repeatable.", multiple=True),
    flag("--pair", str, "The second text of a pair; one for each --text.", multiple=True),
    *shared.FILES,
    flag("--pair-column", str, "The column or key with the second text of each pair."),
    *option_flags(ClassifyOptions, "classify"),
    *shared.MODEL,
)
def command(
    model: str | None, text: tuple[str, ...], pair: tuple[str, ...], pair_column: str | None, **given: Any
) -> None:
    """Prints the best label of each text or pair, and its score. With --json, every label's score.

    \b
    Examples:
      pipelines classify --text "A fine film."
      pipelines classify --input-file reviews.csv --column review --output-file labels.csv
    """
    loading, options = take(LoadOptions, given), take(ClassifyOptions, given)
    with FileJob(given, text, "--text", lines_from_stdin=True) as job:
        job.open(cells=["label", "truncated"] if options.truncate else ["label"])
        job.pair_up(pair, pair_column)
        if model is None and loading.serialized_model_path is None:
            model = DEFAULT_CLASSIFIER
        hosted = load_model(model, loading, "classify")
        from pipelines.runtime.results import classification

        make, labels = hosted.pooling_builder.for_classifying(options)

        def describe(values: list[float]) -> Record:
            result = classification(labels, values)
            return {"label": result.label, "scores": result.scores}

        identity = Identity("classify", hosted, options, {"pair": pair, "pair_column": pair_column})
        run_pooled(job, identity, make, describe, show=_show)


def _show(record: Record) -> None:
    """A row that failed has an empty line, so that the others keep their places."""
    label = record.get("label")
    write("\n" if label is None else f"{printable(label)}\t{record['scores'][label]:.4f}\n")

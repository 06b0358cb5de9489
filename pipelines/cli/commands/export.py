"""`pipelines export`"""

from pathlib import Path
from typing import Any

import click

from pipelines.cli import flags as shared
from pipelines.cli.flags import FOLDER, flag, flags, option_flag
from pipelines.cli.terminal import note
from pipelines.options import LoadOptions
from pipelines.system.memory import human_size


@click.command("export")
@flags(
    flag("--output", FOLDER, "A new or empty folder, or an earlier bundle to replace.", required=True),
    flag("--no-weights", bool, "Only the graphs, for any checkpoint of the same shape."),
    flag("--target", str, "With --devices gpu: compile for this GPU, such as sm_90a, on a machine without one."),
    shared.MODEL_NAME,
    *(option_flag(name, option) for name, option in LoadOptions.declared() if option.in_bundle),
)
def command(model: str | None, output: Path, no_weights: bool, target: str | None, **given: Any) -> None:
    """Writes a bundle: a compiled model that starts offline, wherever it is copied.

    Capacity is not compiled in, so limits, batch sizes and threads are chosen when the bundle is run.

    \b
    Examples:
      pipelines export --model HuggingFaceTB/SmolLM2-135M-Instruct --output smol
      pipelines generate --model smol --prompt "Hello"
    """
    from pipelines.library.loading import export

    export(model, output, weights=not no_weights, target=target, **given)
    size = sum(path.stat().st_size for path in output.expanduser().rglob("*"))
    note(f"Wrote {output} ({human_size(size)}).")

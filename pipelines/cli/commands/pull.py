"""`pipelines pull`"""

from typing import Any

import click

from pipelines.cli import flags as shared
from pipelines.cli.flags import flags, option_flag, take
from pipelines.cli.terminal import note
from pipelines.options import LoadOptions
from pipelines.system.memory import available_memory, human_size


@click.command("pull")
@click.argument("name", metavar="[MODEL]", required=False)
@flags(
    shared.MODEL_NAME,
    *(option_flag(name, option) for name, option in LoadOptions.declared() if option.in_bundle or name == "adapter"),
)
def command(name: str | None, model: str | None, **given: Any) -> None:
    """Downloads and builds a model, and runs nothing. With the same options, it then starts at once, offline.

    \b
    Examples:
      pipelines pull HuggingFaceTB/SmolLM2-135M-Instruct
      pipelines pull HuggingFaceTB/SmolLM2-1.7B-Instruct --quantization-encoding q8_0
    """
    if name and model:
        raise click.UsageError("give the model once, with or without --model")
    options = take(LoadOptions, given)

    from pipelines.bundle.drafts import find_draft
    from pipelines.bundle.lora import read_factors
    from pipelines.bundle.resolve import chosen_adapter, resolve

    bundle = resolve(name or model, options)
    if adapter := chosen_adapter(bundle, options):
        read_factors(adapter, bundle)
    draft = find_draft(bundle, options, available_memory() - bundle.weight_bytes)
    for each in filter(None, (bundle, draft)):
        each.find_graphs()
    note(f"{name or model or bundle.name} is ready ({human_size(bundle.weight_bytes)}).")

"""`pipelines list`"""

import click

from pipelines.cli.terminal import write
from pipelines.options import ENCODINGS
from pipelines.system.memory import human_size

_COMMANDS = {
    "decoder": "generate, chat, score, serve",
    "seq2seq": "generate, score, serve",
    "encoder": "embed, classify, serve",
}


@click.command("list")
def command() -> None:
    """Shows the supported architectures and encodings, and the models on this machine."""
    from architectures.registry import ARCHITECTURES
    from architectures.weights.types import WEIGHT_TYPES
    from pipelines.bundle.inventory import local_models

    click.echo(f"{'Architecture':<21}{'Kind':<10}Commands")
    for name, architecture in ARCHITECTURES.items():
        click.echo(f"{name:<21}{architecture.kind:<10}{_COMMANDS[architecture.kind]}")
    click.echo(f"\nEncodings: {', '.join(ENCODINGS)}")
    click.echo(f"GGUF types that stay at their size: {', '.join(WEIGHT_TYPES)}")
    models = local_models()
    click.echo("\nOn this machine:" if models else "\nNo model is on this machine; `pipelines pull MODEL` gets one.")
    for model in models:
        write(f"{human_size(model.size):>10}  {model.state:<17} {model.name}\n")

"""`pipelines list`"""

import click

from pipelines.options import ENCODINGS

_COMMANDS = {
    "decoder": "generate, chat, score, serve",
    "seq2seq": "generate, score, serve",
    "encoder": "embed, classify, serve",
}


@click.command("list")
def command() -> None:
    """Shows the supported architectures and encodings."""
    from architectures.registry import ARCHITECTURES
    from architectures.weights.types import WEIGHT_TYPES

    click.echo(f"{'Architecture':<21}{'Kind':<10}Commands")
    for name, architecture in ARCHITECTURES.items():
        click.echo(f"{name:<21}{architecture.kind:<10}{_COMMANDS[architecture.kind]}")
    click.echo(f"\nEncodings: {', '.join(ENCODINGS)}")
    click.echo(f"GGUF types that stay at their size: {', '.join(WEIGHT_TYPES)}")

"""`pipelines cache`"""

import click

from pipelines.cli.flags import flag, flags
from pipelines.cli.terminal import note, write
from pipelines.errors import PipelinesError
from pipelines.system.memory import human_size


@click.group("cache")
def command() -> None:
    """Shows or frees the bundle cache. PIPELINES_CACHE_DIR moves it.

    \b
    Examples:
      pipelines cache list
      pipelines cache clear --model openai-community/gpt2
    """


@command.command("list")
def show() -> None:
    """Shows each entry and its size."""
    from pipelines.bundle import cache

    entries = cache.entries()
    for entry in entries:
        described = "(unfinished or damaged)"
        if manifest := entry.manifest:
            strategy = f", {manifest.graphs.strategy}" if manifest.graphs else ""
            described = f"{manifest.source} ({manifest.encoding}{strategy})"
        write(f"{human_size(entry.size):>10}  {entry.path.parent.name:<8} {described}\n")
    write(f"{human_size(sum(entry.size for entry in entries)):>10}  in {cache.cache_root()}\n")


@command.command("clear")
@flags(flag("--model", str, "Only the entries that were built for this model."))
def clear(model: str | None) -> None:
    """Removes entries. Downloaded checkpoints and exported bundles stay."""
    from pipelines.bundle import cache

    entries = cache.entries() if model is None else cache.entries_of(model)
    if model is not None and not entries:
        raise PipelinesError(f"the cache holds nothing for {model}; `pipelines cache list` shows the names")
    for entry in entries:
        cache.remove(entry)
    note(f"Freed {human_size(sum(entry.size for entry in entries))}.")

"""Flags that several commands share."""

import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click

from pipelines.cli.terminal import explain
from pipelines.errors import OptionError, PipelinesError
from pipelines.options import ENCODINGS, STRATEGIES, LoadOptions, Options, from_keywords

if TYPE_CHECKING:
    from pipelines.library.embedding_model import EmbeddingModel
    from pipelines.library.language_model import LanguageModel

Function = TypeVar("Function", bound=Callable[..., Any])
Flag = tuple[str, dict[str, Any]]
FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)


def flag(names: str, kind: Any, text: str, **settings: Any) -> Flag:
    """`bool` makes a switch."""
    typed: dict[str, Any] = {"is_flag": True} if kind is bool else {"type": kind}
    if kind in (int, float):
        typed["metavar"] = "N" if kind is int else "X"
    return names, {**typed, "help": text, **settings}


def flags(*wanted: Flag, only: Collection[str] | None = None) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for names, settings in reversed(wanted):
            if only is None or names.split()[0][2:].replace("-", "_") in only:
                function = click.option(*names.split(), **settings)(function)
        return function

    return decorate


MODEL = (
    flag("--model --huggingface-repo-id", str, "Hub id, checkpoint folder, GGUF file or bundle.", metavar="MODEL"),
    flag("--revision", str, "Branch, tag or commit on the hub."),
    flag("--weight-path", str, "Weight file to use in place of the model's own.", multiple=True, metavar="FILE"),
    flag("--quantization-encoding", click.Choice(ENCODINGS), "How weights are kept; auto keeps them as stored."),
    flag("--serialized-model-path", FOLDER, "Use this bundle's compiled graphs; without --model, its weights too."),
    flag("--save-to-serialized-model-path", FOLDER, "Also export the bundle here."),
    flag("--force-download", bool, "Ask the hub again, and rebuild the cached weights."),
    flag("--verify", bool, "Check the weights against their checksum."),
    flag("--max-length", int, "Context limit, at most the model's."),
    flag("--max-source-length", int, "An encoder-decoder's input limit."),
    flag("--max-batch-size --max-cache-batch-size", int, "Sequences run together. [default: 64]"),
    flag("--kv-cache-tokens", int, "Size of the page pool. [default: bounded by free memory]"),
    flag("--no-prefix-cache", bool, "Do not reuse the pages of earlier prompts."),
    flag("--cache-strategy", click.Choice(STRATEGIES), "Paged with our kernels (the default), or padded on stock ops."),
    flag("--pad-to-multiple-of", int, "Padding for the naive strategy."),
    flag("--max-num-steps", int, "Decode steps between scheduling decisions. [default: 8]"),
    flag("--speculate", bool, "Guess ahead from the text so far. Same tokens; faster where the reply copies."),
    flag("--enable-echo", bool, "Accepted for scripts that pass it; echo always works.", expose_value=False),
    flag("--devices", str, "cpu (the default), gpu or gpu:N.", metavar="DEVICE"),
    flag("--threads", int, "[default: the cores that the process may use]"),
)
SAMPLING = (
    flag("--system", str, "A system message for the chat template."),
    flag("--max-new-tokens", int, "[default: the model's; else to the end of the text or of the context]"),
    flag("--temperature", float, "0 is greedy. [default: the model's; else 0]"),
    flag("--top-k", int, "Sample among this many best tokens."),
    flag("--top-p", float, "Sample among the best tokens that reach this probability together."),
    flag("--min-p", float, "Sample among tokens at least this likely, relative to the best."),
    flag("--repetition-penalty", float, "Above 1, discourages tokens that the text already has."),
    flag("--seed", int, "Makes sampling repeat."),
    flag("--stop", str, "End before this text. Repeatable.", multiple=True),
)
FILES = (
    flag(
        "--input-file",
        str,
        "Text with one item a line, JSON, JSON Lines, CSV or TSV; - is standard input.",
        metavar="FILE",
    ),
    flag("--input-format", click.Choice(["text", "jsonl", "json", "csv", "tsv"]), "[default: from the file's name]"),
    flag("--column", str, "The column or key with the text. [default: prompt, text, or the only one]"),
    flag("--encoding", str, "The input's text encoding. [default: UTF-8, UTF-16 or Windows-1252]"),
    flag("--output-file", FILE, "Write JSON Lines here."),
    flag("--resume", bool, "Continue an interrupted run into --output-file."),
    flag("--json as_json", bool, "Print one JSON object for each item."),
)
SNAPSHOTS = (
    flag("--load-cache", FILE, "Start with this snapshot in the prefix cache."),
    flag("--save-cache", FILE, "Write the prefix cache here at the end."),
)


def take(kind: type[Options], given: dict[str, Any]) -> Options:
    """Removes this kind's options from the command's arguments. A value out of range is a usage error."""
    if kind is LoadOptions:
        given["prefix_cache"] = not given.pop("no_prefix_cache", False)
    names = {field.name for field in dataclasses.fields(kind)} & given.keys()
    try:
        return from_keywords(kind, {name: given.pop(name) for name in names})
    except OptionError as error:
        raise click.UsageError(explain(error)) from error


def _load(model: str | None, options: LoadOptions, *, encoder: bool) -> object:
    from pipelines.library.loading import find, start

    bundle = find(model, options)
    if (bundle.plan.architecture.kind == "encoder") != encoder:
        problem = "generates text; embed needs an encoder" if encoder else "is an encoder; use `pipelines embed`"
        raise PipelinesError(f"{bundle.name} {problem}")
    return start(bundle, options)


def load_language_model(model: str | None, options: LoadOptions) -> "LanguageModel":
    return cast("LanguageModel", _load(model, options, encoder=False))


def load_embedding_model(model: str | None, options: LoadOptions) -> "EmbeddingModel":
    return cast("EmbeddingModel", _load(model, options, encoder=True))


def prepare_snapshots(model: "LanguageModel", load: Path | None, save: Path | None) -> None:
    if save:
        model._check_dump(save)
    if load:
        model.cache_load(load)

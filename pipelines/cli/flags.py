"""Makes flags from declared options, and lists the other flags that several commands share."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from dataprocessing.files.decoding import read_text
from pipelines.cli.terminal import explain
from pipelines.declarations import SWITCH, Option, Options
from pipelines.errors import OptionError, PipelinesError
from pipelines.options import LoadOptions

SomeOptions = TypeVar("SomeOptions", bound=Options)
Function = TypeVar("Function", bound=Callable[..., Any])
Flag = tuple[str, dict[str, Any]]
FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
FILES_READ = "pipelines.files_read"
"""In the context's `meta`: the files whose flags give their contents, and not their names."""


def flag(names: str, kind: Any, text: str, **settings: Any) -> Flag:
    """`bool` makes a switch."""
    typed: dict[str, Any] = {"is_flag": True} if kind is bool else {"type": kind}
    if kind in (int, float):
        typed["metavar"] = "N" if kind is int else "X"
    return names, {**typed, "help": text, **settings}


def flags(*wanted: Flag) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for names, settings in reversed(wanted):
            function = click.option(*names.split(), **settings)(function)
        return function

    return decorate


def option_flags(options: type[Options], command: str | None = None) -> list[Flag]:
    """One for each option that the command accepts."""
    return [option_flag(name, option) for name, option in options.declared() if option.accepted_by(command)]


def option_flag(name: str, option: Option) -> Flag:
    """The command gets the option's value under the option's name, or None."""
    word = name.replace("_", "-")
    if option.kind is SWITCH:
        return _switch(name, word, option)
    by_word = {str(value).lower(): value for value in option.kind.choices}
    forms: dict[str, tuple[Any, dict[str, Any]]] = {
        "whole": (int, {}),
        "number": (float, {}),
        "choice": (click.Choice(list(by_word)), {"callback": _converting(by_word.get)}),
        "text": (str, {"metavar": option.metavar}),
        "size": (str, {"metavar": "SIZE"}),
        "texts": (str, {"multiple": True}),
        "folder": (FOLDER, {}),
        "file": (FILE, {}),
        "files": (str, {"multiple": True, "metavar": "FILE"}),
        "json file": (FILE, {"callback": _converting(_read_json)}),
        "named paths": (str, {"multiple": True, "metavar": "NAME=PATH", "callback": _named_paths}),
        "variables": (str, {"multiple": True, "metavar": "KEY=VALUE", "callback": _variables}),
    }
    kind, settings = forms[option.kind.name]
    text = option.help
    if option.default:
        text += f" [default: {option.default}]"
    if "multiple" in settings:
        text += " Repeatable."
    return flag(f"{option.flags or '--' + word} {name}", kind, text, **settings)


def _switch(name: str, word: str, option: Option) -> Flag:
    if option.default is None:
        return flag(f"--{word}/--no-{word}", bool, option.help, default=None)
    if option.default:
        text = f"Do not {option.help[0].lower()}{option.help[1:]}"
        return flag(f"--no-{word} {name}", bool, text, callback=_converting(lambda given: not given))
    return flag(f"--{word}", bool, option.help)


def _converting(convert: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    return lambda context, parameter, value: None if value is None else convert(value)


def _variables(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, Any] | None:
    """A value is JSON if it can be read so, and otherwise text. Python's False is not to be the true text "False"."""
    variables = {}
    for each in given:
        key, equals, value = each.partition("=")
        if not key or not equals:
            raise click.BadParameter(f"{each!r} is not KEY=VALUE")
        try:
            variables[key] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            variables[key] = value
    return variables or None


def _named_paths(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, str] | None:
    """One without a name goes by its path."""
    paths = {}
    for each in given:
        name, equals, path = each.partition("=")
        if not equals or Path(each).exists():
            name = path = each
        if not name or not path or name in paths:
            raise click.BadParameter(f"{each!r} is not NAME=PATH with a name of its own")
        paths[name] = path
    return paths or None


def _read_json(path: Path) -> Any:
    click.get_current_context().meta.setdefault(FILES_READ, []).append(path)
    text = read_text(path, str(path))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise PipelinesError(f"{path} is not valid JSON: {error}") from error


MODEL_FLAGS = "-m --model --huggingface-repo-id"
MODEL_HELP = "Hub id (with :TAG for one of its GGUF files), checkpoint or adapter folder, GGUF file or bundle."
MODEL_NAME = flag(MODEL_FLAGS, str, MODEL_HELP, metavar="MODEL")
ENABLE_ECHO = flag("--enable-echo", bool, "Accepted for scripts that pass it; echo always works.", expose_value=False)
MODEL = (MODEL_NAME, *option_flags(LoadOptions), ENABLE_ECHO)
FILES = (
    flag(
        "--input-file",
        str,
        "Text with one item a line, JSON, JSON Lines, CSV or TSV; - is standard input.",
        metavar="FILE",
    ),
    flag("--input-format", click.Choice(["text", "jsonl", "json", "csv", "tsv"]), "[default: from the file's name]"),
    flag("--column", str, "The column or key with the text. [default: prompt, text, or the only one]"),
    flag("--template", str, 'Make each text from its row\'s columns, as in "Classify: {review}".'),
    flag("--encoding", str, "The input's text encoding. [default: UTF-8 or UTF-16]"),
    flag("--output-file", FILE, "Write here: .jsonl or .json; .npy for embed; .csv for generate and classify."),
    flag("--resume", bool, "Continue an interrupted run into --output-file."),
    flag("--json as_json", bool, "Print one JSON object for each item."),
)
SNAPSHOTS = (
    flag("--load-cache", FILE, "Start with this snapshot in the prefix cache."),
    flag("--save-cache", FILE, "Write the prefix cache here at the end."),
)


def take(options: type[SomeOptions], given: dict[str, Any]) -> SomeOptions:
    """Removes these options from the command's arguments. A value out of range is a usage error."""
    names = [name for name, _ in options.declared() if name in given]
    try:
        return options.from_keywords({name: given.pop(name) for name in names})
    except OptionError as error:
        raise click.UsageError(explain(error)) from error

"""The functions that a model may call, and the choice among them, as OpenAI's chat API spells both."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dataprocessing.errors import InputError

NAME = r"[A-Za-z0-9_.:/-]+"


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    """A JSON schema of an object."""
    description: str = ""
    takes_arguments: bool = True
    """False if it was declared without parameters. Templates still expect a schema."""
    is_shown: bool = True
    """False if a message declares it, rather than the template's list of tools."""
    is_allowed: bool = True
    """False if a message has withdrawn it."""

    @functools.cached_property
    def schema(self) -> dict[str, Any]:
        """What its arguments must fit."""
        from dataprocessing.schemas.dialects import standardized

        schema = standardized(self.parameters) | {"type": "object"}
        return schema if self.takes_arguments else schema | {"maxProperties": 0}

    def declaration(self) -> dict[str, Any]:
        """As chat templates take it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Toolset:
    """What one reply may call."""

    shown: tuple[Tool, ...] = ()
    allowed: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = True


def read_toolset(tools: Sequence[Any], choice: Any, *, parallel: bool) -> Toolset:
    by_name: dict[str, Tool] = {}
    for index, given in enumerate(tools):
        tool = given if isinstance(given, Tool) else read_tool(given, f"tools[{index}]")
        if tool.name in by_name:
            raise InputError(f"two tools have the name {tool.name}")
        by_name[tool.name] = tool
    shown = tuple(tool for tool in by_name.values() if tool.is_shown)
    by_name = {name: tool for name, tool in by_name.items() if tool.is_allowed}
    match choice:
        case "none":
            return Toolset(shown)
        case None | "auto" | "required":
            allowed, required = tuple(by_name.values()), choice == "required"
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*named]}}:
            allowed, required = tuple(_chosen(each, by_name) for each in named), mode == "required"
        case {"type": "function"}:
            allowed, required, parallel = (_chosen(choice, by_name),), True, False
        case _:
            raise InputError(
                'tool_choice must be none, auto, required, {"type": "function", "function": {"name": ...}} '
                "or of the type allowed_tools"
            )
    if required and not allowed:
        raise InputError("tool_choice requires a call, but there is no tool to call")
    return Toolset(shown, allowed, required, parallel)


def read_tool(given: Any, place: str) -> Tool:
    if not isinstance(given, Mapping) or given.get("type", "function") != "function":
        raise InputError(f"{place} must be an object of the type function")
    function = given.get("function", given)
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise InputError(f"{place} needs a function whose name has only ASCII letters, digits and _ . : / -")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise InputError(f"the parameters of the tool {name} must be a JSON schema of the type object")
    description = function.get("description") or ""
    if not isinstance(description, str):
        raise InputError(f"the description of the tool {name} must be text")
    return Tool(name, dict(parameters), description, takes_arguments=bool(function.get("parameters")))


def _chosen(choice: Any, by_name: Mapping[str, Tool]) -> Tool:
    match choice:
        case {"function": {"name": str(name)}}:
            if name not in by_name:
                raise InputError(f"tool_choice names {name!r}, which is not among the tools")
            return by_name[name]
    raise InputError('tool_choice must name a tool as {"type": "function", "function": {"name": ...}}')

"""Makes plain functions of the tools that agents declare: those in a namespace, that take text, or that come later."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from dataprocessing.tools import Tool, read_tool
from pipelines.errors import user_errors
from pipelines.serve.http.errors import ApiError
from pipelines.serve.http.responses import Json

TEXT_ARGUMENT = "input"
SEARCH = "tool_search"


@dataclass(frozen=True)
class Declared:
    """A tool as its client knows it."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None
    function: Tool


def full_name(name: Any, namespace: Any) -> Any:
    """As the model knows it."""
    return f"{namespace}.{name}" if namespace else name


class Toolbox:
    """A deferred tool is shown where the conversation loads it, so that the prompt before that stays as it was."""

    def __init__(self, tools: Iterable[Any], *, may_defer: bool) -> None:
        """The tools have the shapes of OpenAI's Responses. If the client has no means to load one, all are shown."""
        self.ignored: list[str] = []
        self.declared: dict[str, Declared] = {}
        self._functions: dict[str, Tool] = {}
        for each, is_deferred in self._read(tools, None):
            if each.function.name in self.declared:
                raise ApiError(400, f"two tools have the name {each.function.name}", param="tools")
            self.declared[each.function.name] = each
            if not (is_deferred and may_defer):
                self._functions[each.function.name] = each.function

    @property
    def functions(self) -> list[Tool]:
        """Those that are shown from the start, or have been loaded."""
        return list(self._functions.values())

    def load(self, name: Any) -> str:
        """Lets the model call a declared tool, and returns the text that tells it so."""
        if not isinstance(name, str) or name not in self.declared:
            raise ApiError(400, f"the request refers to the tool {name!r}, which is not among the tools", param="tools")
        if name in self._functions:  # The model has seen it.
            self._functions[name] = replace(self._functions[name], is_allowed=True)
            return f"You can now call the tool {name}."
        function = self._functions[name] = replace(self.declared[name].function, is_shown=False)
        return f"You can now call this tool: {json.dumps(function.declaration(), ensure_ascii=False)}"

    def add(self, tools: Iterable[Any]) -> str:
        """As `load`, for tools that come with their declarations."""
        added = {each.function.name: each for each, _ in self._read(tools, None)}
        for name, each in added.items():
            if name not in self._functions:
                self.declared[name] = each
            elif each != self.declared[name]:
                raise ApiError(400, f"two tools have the name {name}", param="tools")
        return "\n".join(map(self.load, added))

    def remove(self, name: Any) -> str:
        self.load(name)
        self._functions[name] = replace(self._functions[name], is_allowed=False)
        return f"You can no longer call the tool {name}."

    def _read(self, tools: Iterable[Any], namespace: Json | None) -> Iterator[tuple[Declared, bool]]:
        """Each with whether it is deferred. One that would have to run on the server is skipped."""
        for index, tool in enumerate(tools):
            if not isinstance(tool, dict):
                raise ApiError(400, f"tools[{index}] must be an object", param="tools")
            kind = tool.get("type") or "function"
            if kind == "namespace" and namespace is None:
                if not isinstance(tool.get("name"), str) or not isinstance(tool.get("tools"), list):
                    raise ApiError(400, f"the namespace tools[{index}] needs a name and its tools", param="tools")
                yield from self._read(tool["tools"], tool)
            elif kind in ("function", "custom") or (kind == SEARCH and tool.get("execution") == "client"):
                yield self._declared(tool, kind, namespace or {}, index), tool.get("defer_loading") is True
            else:
                self.ignored.append(f"tools.{kind}")

    @user_errors()
    def _declared(self, tool: Json, kind: Any, namespace: Json, index: int) -> Declared:
        fields = {"name": SEARCH} if kind == SEARCH else self._taking_text(tool) if kind == "custom" else {}
        own = read_tool(tool | fields | {"type": "function"}, f"tools[{index}]")
        # What a namespace is for is said once, with its first tool.
        about = namespace.get("description") if index == 0 else None
        description = "\n\n".join(map(str, filter(None, (about, own.description))))
        named = {"name": full_name(own.name, namespace.get("name")), "description": description}
        function = replace(own, **named)
        read_tool(function.declaration(), f"the namespace of {own.name}")
        return Declared(kind, own.name, namespace.get("name"), function)

    def _taking_text(self, tool: Json) -> Json:
        """A pattern is followed. A grammar is only shown to the model."""
        text: Json = {"type": "string"}
        match tool.get("format"):
            case {"type": "grammar", "syntax": "regex", "definition": str(pattern)}:
                text["pattern"] = f"^(?:{pattern})$"
            case {"type": "grammar", "syntax": "lark", "definition": str(grammar)}:
                text["description"] = f"Text that follows this Lark grammar:\n{grammar}"
                self.ignored.append("tools.format")
            case None | {"type": "text"}:
                pass
            case _:
                raise ApiError(400, "a custom tool's format is text, or a grammar in lark or regex", param="tools")
        schema = {"type": "object", "properties": {TEXT_ARGUMENT: text}, "required": [TEXT_ARGUMENT]}
        return {"parameters": schema | {"additionalProperties": False}}

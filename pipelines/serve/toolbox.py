"""Makes plain functions of the tools that agents declare: those in a namespace, that take text, or that come later."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dataprocessing.tools import NAME, Tool, read_tool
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
    about: str = field(default="", compare=False)
    """What its namespace is for."""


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
        self._introduced: set[str | None] = set()  # Namespaces
        for each, is_deferred in self._read(tools, None):
            if each.function.name in self.declared:
                raise ApiError(400, f"two tools have the name {each.function.name}", param="tools")
            self.declared[each.function.name] = each
            if not (is_deferred and may_defer):
                self._functions[each.function.name] = self._introduce(each)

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
        function = self._functions[name] = replace(self._introduce(self.declared[name]), is_shown=False)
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
        """One that the model was never given, such as a hosted one, needs no word."""
        if not isinstance(name, str) or name not in self._functions:
            return ""
        self._functions[name] = replace(self._functions[name], is_allowed=False)
        return f"You can no longer call the tool {name}."

    def choose(self, name: Any) -> Json:
        """A tool that `tool_choice` names, as the chat route nests it. If it is still deferred, it is shown."""
        if isinstance(name, str) and name in self.declared and name not in self._functions:
            self._functions[name] = self._introduce(self.declared[name])
        return {"type": "function", "function": {"name": name}}

    def _introduce(self, tool: Declared) -> Tool:
        """What a namespace is for is said once, with the first of its tools that the model sees."""
        about = "" if tool.namespace in self._introduced else tool.about
        self._introduced.add(tool.namespace)
        return replace(tool.function, description="\n\n".join(filter(None, (about, tool.function.description))))

    def _read(self, tools: Iterable[Any], namespace: Json | None) -> Iterator[tuple[Declared, bool]]:
        """Each with whether it is deferred. One that would have to run on the server is skipped."""
        for index, tool in enumerate(tools):
            if not isinstance(tool, dict):
                raise ApiError(400, f"tools[{index}] must be an object", param="tools")
            kind = tool.get("type") or "function"
            if kind == "namespace" and namespace is None:
                name = tool.get("name")
                if not (isinstance(name, str) and re.fullmatch(NAME, name) and isinstance(tool.get("tools"), list)):
                    message = f"the namespace tools[{index}] needs its tools, and a name such as a function has"
                    raise ApiError(400, message, param="tools")
                yield from self._read(tool["tools"], tool)
            elif kind in ("function", "custom") or (kind == SEARCH and tool.get("execution") == "client"):
                yield self._declared(tool, kind, namespace or {}, index), tool.get("defer_loading") is True
            else:
                self.ignored.append(f"tools.{kind}")

    @user_errors()
    def _declared(self, tool: Json, kind: Any, namespace: Json, index: int) -> Declared:
        fields = {"name": SEARCH} if kind == SEARCH else self._taking_text(tool) if kind == "custom" else {}
        own = read_tool(tool | fields | {"type": "function"}, f"tools[{index}]")
        name, about = full_name(own.name, namespace.get("name")), str(namespace.get("description") or "")
        return Declared(kind, own.name, namespace.get("name"), replace(own, name=name), about)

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

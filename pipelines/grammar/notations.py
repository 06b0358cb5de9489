"""Rules for a tool's arguments in the notations that are not JSON."""

import re
from typing import ClassVar

from dataprocessing.replies.arguments import GEMMA_QUOTE
from dataprocessing.replies.formats import SPACE, Notation
from dataprocessing.schemas.branches import Schema, branches
from pipelines.grammar.characters import VERBATIM, python_quoting
from pipelines.grammar.lark import ANY_TEXT, NOTHING, Rules, either, regex, text, without
from pipelines.grammar.strings import Strings
from pipelines.grammar.values import JsonValues, content

_SPACE = regex(SPACE)
_LIMITS = ("enum", "minLength", "maxLength", "patterns", "format")
_XML_START, _XML_END = text("<parameter="), text("\n</parameter>\n")
_JSON_STARTS = {"array": r'\[[-\s0-9"\[\]{tfn]', "object": r'\{[\s"}]'}


def _is_free(branch: Schema) -> bool:
    return branch["type"] == "string" and not any(branch.get(key) not in (None, []) for key in _LIMITS)


class _Verbatim(JsonValues):
    """A notation with text that has no escapes. Templates print its other values with Python's `str`."""

    _WORDS: ClassVar = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}

    def __init__(self, rules: Rules, root: Schema) -> None:
        super().__init__(rules, root)
        self._verbatim = Strings(rules, VERBATIM)

    def _bare_key(self, branch: Schema, shape: str) -> str:
        """A key that is not listed must have this shape, so that its end can be found."""
        key = content(self._verbatim, branch)
        return key if "enum" in branch else f"({key} & {regex(shape)})"


class _GemmaValues(_Verbatim):
    """JSON with bare keys, and with strings that have a marker as their quote."""

    def _string(self, branch: Schema) -> str:
        characters, quote = content(self._verbatim, branch), self._rules.marker(GEMMA_QUOTE)
        if GEMMA_QUOTE not in self._rules.tokens:
            return f"{quote} {self._rules.lazy(f'{characters} {quote}')}"
        return f"{quote} {self._rules.terminal(without(GEMMA_QUOTE) if _is_free(branch) else characters)} {quote}"

    def _key(self, branch: Schema) -> str:
        return self._bare_key(branch, r"[^\s:,{}\[\]<][^\n:,{}\[\]]*") + f' ":" {_SPACE}'


class _PythonValues(_Verbatim):
    """Python's literals, or JSON's."""

    def _quoted(self, branch: Schema) -> str:
        return either(
            f"{text(quote)} {content(Strings(self._rules, python_quoting(quote)), branch)} {text(quote)}"
            for quote in "\"'"
        )


class _KeywordArguments(_Verbatim):
    def __init__(self, rules: Rules, root: Schema) -> None:
        super().__init__(rules, root)
        self._values = _PythonValues(rules, root)

    def value(self, schema: object) -> str | None:
        return self._values.value(schema)

    def rule(self) -> str:
        found = (self._members(branch, self._comma, NOTHING) for branch in branches(self._root, self._root))
        return f"{_SPACE} {either(filter(None, found))} {_SPACE}"

    def _key(self, branch: Schema) -> str:
        for key in branch.get("enum", ()):
            if not re.fullmatch(r"[^=),\s]([^=]*[^=\s])?", key):
                raise ValueError(f"{key!r} cannot be the name of a keyword argument")
        return self._bare_key(branch, r"[^=(),\s]+") + " / ?= ?/"


class _XmlArguments(_Verbatim):
    """Each argument is `<parameter=KEY>`, a line break, bare text or JSON, and the closing tag."""

    def __init__(self, rules: Rules, root: Schema) -> None:
        super().__init__(rules, root)
        self._json = JsonValues(rules, root)

    def rule(self) -> str:
        found = (self._members(branch, _XML_START, NOTHING, _XML_START) for branch in branches(self._root, self._root))
        return either(filter(None, found))

    def _key(self, branch: Schema) -> str:
        return self._bare_key(branch, r"[^\n>]+") + r' ">\n"'

    def _forms(self, found: list[Schema]) -> list[str]:
        if any(map(_is_free, found)):  # It covers every other value. The reader tells them apart.
            return [self._rules.lazy(f"{ANY_TEXT} {_XML_END}")]
        # A string that started as JSON does would be the longer lexeme, and so rule the JSON out.
        starts = [regex(_JSON_STARTS[branch["type"]]) for branch in found if branch["type"] in _JSON_STARTS]
        unlike_json = f" & ~({either(starts)} {ANY_TEXT})" if starts else ""
        forms = []
        for branch in found:
            if branch["type"] == "string":
                forms.append(self._rules.lazy(f"({content(self._verbatim, branch)}{unlike_json}) {_XML_END}"))
            elif branch["type"] in ("boolean", "null"):
                forms.append(self._rules.lazy(f"{self.branch(branch)} {_XML_END}"))
            elif value := self._json.branch(branch):
                is_lexeme = branch["type"] in ("integer", "number") and "multipleOf" not in branch
                forms.append(self._rules.lazy(f"{value} {_XML_END}") if is_lexeme else f"{value} {_XML_END}")
        return forms


NOTATIONS: dict[Notation, type[JsonValues]] = {
    "json": JsonValues,
    "xml": _XmlArguments,
    "gemma": _GemmaValues,
    "python": _KeywordArguments,
}

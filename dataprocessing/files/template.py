"""Makes an item's text from the columns of its row."""

import re
from collections.abc import Sequence

from dataprocessing.errors import InputError
from dataprocessing.files.rows import matching

_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_ESCAPE = "write a brace that is meant as it stands twice"


class Template:
    """`{name}` stands for a column, and `{{` and `}}` for braces. What a cell holds is never read as a template."""

    def __init__(self, source: str) -> None:
        self._source = source
        self.names: list[str] = list(dict.fromkeys(filter(None, _PART.findall(source))))
        if not self.names:
            raise InputError('the template names no column; write one in braces, as in "Classify: {review}"')

    def columns(self, header: Sequence[str]) -> list[int]:
        """Where each of its names is."""
        found = []
        for name in self.names:
            places = matching(header, name)
            if len(places) > 1:
                raise InputError(f"more than one column is named {name!r}; rename one")
            if not places:
                listed = ", ".join(repr(each) for each in header if each.strip())
                raise InputError(f"the template has {{{name}}}, but the columns are {listed}; {_ESCAPE}")
            found += places
        return found

    def fill(self, values: Sequence[str]) -> str:
        """Takes one for each of its names."""
        by_name = dict(zip(self.names, values, strict=True))
        return _PART.sub(lambda part: by_name[part[1]] if part[1] else part[0][0], self._source)

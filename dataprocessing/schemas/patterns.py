"""A schema's regular expressions, and its string formats as regular expressions."""

import functools
import time

import regex

_SECONDS_A_MATCH = 0.05
CHARACTER_CLASS = r"\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\]"
_SYNTAX = regex.compile(
    rf"\[\^\](?=[*+?{{)$]|\Z)|{CHARACTER_CLASS}|\\[upPN]\{{[^}}]*\}}|\\k<\w+>|\\.|\{{(?!\d+,?\d*\}}|,\d+\}})|\$",
    regex.DOTALL,
)
_WITHIN_CLASS = regex.compile(r"(-?)\\d(-?)|\\u\{\w+\}|\\.", regex.DOTALL)
_RESPELLED = {"[^]": r"[\s\S]", r"\d": "[0-9]", r"\D": "[^0-9]", "{": r"\{"}
_MULTILINE = regex.compile(r"\(\?[a-z]*m")

_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:([0-5][0-9]|60)(\.[0-9]{{1,9}})?([Zz]|[+-]{_CLOCK})"
_SECONDS = r"[0-9]+(\.[0-9]{1,9})?S"
_HOURS = f"T([0-9]+H([0-9]+M)?({_SECONDS})?|[0-9]+M({_SECONDS})?|{_SECONDS})"
_DAYS = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = r"[\p{L}\p{M}0-9]+(-+[\p{L}\p{M}0-9]+)*"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_MAILBOX = r"[\p{L}\p{M}0-9!#$%&'*+/=?^_`{|}~-]+"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"


def _ipv6() -> str:
    forms = [f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})"]
    for before in range(8):  # The groups on either side of "::" are at most seven.
        start = ":".join([_GROUP] * before)
        forms.append(f"{start}::(({_GROUP}:){{0,{6 - before}}}{_GROUP})?" if before < 7 else f"{start}::")
        if before < 6:
            forms.append(f"{start}::({_GROUP}:){{0,{5 - before}}}{_IPV4}")
    return "|".join(forms)


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_MAILBOX}(\.{_MAILBOX})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": r'[A-Za-z][A-Za-z0-9+.-]*:[^\x00-\x20"<>\\^`{|}\x7f]*',
    "uuid": _uuid(_HEX, _HEX),
    # pydantic's own
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
}
FORMATS = {name: f"^({pattern})$" for name, pattern in _FORMATS.items()}
"""Names of hosts, mailboxes and pages may have letters of any script."""
ANY_TEXT_FORMATS = ("path", "file-path", "directory-path", "binary", "password")


def is_multiline(pattern: str) -> bool:
    """Whether `^` and `$` may stand for the ends of a line."""
    return bool(_MULTILINE.search(pattern))


@functools.lru_cache(256)
def translated(pattern: str) -> str:
    """From JSON Schema's syntax, which is JavaScript's, to that of the `regex` module."""
    respelled = _RESPELLED if is_multiline(pattern) else _RESPELLED | {"$": r"\Z"}

    def part(found: regex.Match[str]) -> str:
        text = found[0]
        if text in respelled:
            return respelled[text]
        if text.startswith("["):
            return _WITHIN_CLASS.sub(part_of_class, text)
        if code := regex.fullmatch(r"\\u\{([0-9a-fA-F]{1,6})\}", text):
            return rf"\U{code[1]:0>8}"
        return rf"\g{text[2:]}" if text.startswith(r"\k<") else text

    def part_of_class(found: regex.Match[str]) -> str:
        if found[1] is None:
            return part(found) if found[0].startswith(r"\u") else found[0]
        return "0-9" + r"\-" * bool(found[1] or found[2])

    return _SYNTAX.sub(part, pattern)


def matches(pattern: str, text: str) -> bool:
    """Raises `TimeoutError` for a pattern that backtracks for too long."""
    compiled, seconds = regex.compile(translated(pattern)), _SECONDS_A_MATCH + len(text) / 1e6
    deadline = time.thread_time() + seconds
    while True:
        try:
            return bool(compiled.search(text, timeout=seconds, concurrent=False))
        except TimeoutError:
            if time.thread_time() > deadline:  # The library's own clock counts the work of other threads too.
                raise

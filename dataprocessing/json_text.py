"""JSON for readers that take it line by line."""

import msgspec

# JSON allows these in a string as they are, but Python's `splitlines` and some HTTP clients end a line at them.
_LINE_ENDS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


def json_line(value: object) -> bytes:
    """Without the newline."""
    line = msgspec.json.encode(value)
    for raw, escaped in _LINE_ENDS.items():
        line = line.replace(raw, escaped)
    return line

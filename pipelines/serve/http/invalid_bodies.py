"""Says in plain words why a body does not fit its route's schema."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipelines.serve.http.errors import ApiError

# By the type of pydantic's error.
_KINDS = {
    "string_type": "text",
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "an object",
    "model_type": "an object",
    "model_attributes_type": "an object",
    "literal_error": "{expected}",
}
_PROBLEMS = {
    "missing": "is missing",
    "greater_than": "must be above {gt:g}",
    "greater_than_equal": "must be at least {ge:g}",
    "less_than_equal": "must be at most {le:g}",
    "too_short": "is empty",
    "too_long": "has more items than the limit of {max_length}",
    "string_too_short": "is empty",
    "string_too_long": "has more characters than the limit of {max_length}",
    "string_unicode": "is not valid Unicode: it holds a lone surrogate",
    "value_error": "{error}",
}
_Fault = Mapping[str, Any]


def describe_invalid(errors: Sequence[_Fault], body: Any) -> ApiError:
    """One sentence for the first field that is wrong."""
    if errors[0]["type"] == "json_invalid":
        first = errors[0]
        return ApiError(400, f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][1]}")
    located = [(_path(error, body), error) for error in errors]
    located = [(path, error) for path, error in located if path[:1] == located[0][0][:1]]
    # Each form that a field may take gives an error. The one that was meant has the right kind, or got furthest.
    path, error = max(located, key=lambda each: (each[1]["type"] not in _KINDS, len(each[0]), each[0]))
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
    if path[:1] == ["messages"] and any(
        at[-1:] == ["type"] and each["type"] == "literal_error" for at, each in located
    ):
        problem = "cannot be read: only text parts are supported"
    elif error["type"] in _KINDS:
        kinds = [
            _KINDS[each["type"]].format(**each.get("ctx", {}))
            for at, each in located
            if at == path and each["type"] in _KINDS
        ]
        problem = f"must be {' or '.join(dict.fromkeys(kinds))}"
    else:
        problem = _PROBLEMS.get(error["type"], "is not valid").format(**error.get("ctx", {}))
    return ApiError(400, f"{name or 'the body'} {problem}", param=name or None)


def _path(error: _Fault, body: Any) -> list[Any]:
    """The keys and indices that lead to the value, without the names that pydantic gives to a union's forms."""
    path, steps = [], error["loc"][1:]
    for number, step in enumerate(steps, 1):
        is_key = isinstance(body, dict) and step in body
        is_index = isinstance(body, list) and isinstance(step, int)
        if is_key or is_index:
            body = body[step]
            path.append(step)
        elif number == len(steps) and error["type"] == "missing":
            path.append(step)
    return path

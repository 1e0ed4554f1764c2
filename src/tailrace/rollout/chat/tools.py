"""Python functions and JSON schemas as the list that templates take."""

import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from weakref import WeakKeyDictionary

from tailrace.errors import InputError

_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
# Weak, since a tool may be a closure over its episode's sandbox.
_schemas: WeakKeyDictionary[object, str] = WeakKeyDictionary()


def read_tools(tools: object) -> str:
    """A JSON list of OpenAI's tool schemas, or "" without tools."""
    if not isinstance(tools, list | tuple | None):
        raise InputError(f"tools must be a list of functions or JSON schemas, not {tools!r:.60}")
    return f"[{', '.join(map(_schema, tools))}]" if tools else ""


def _schema(tool: object) -> str:
    if hasattr(tool, "model_dump"):
        tool = tool.model_dump(exclude_none=True)
    if isinstance(tool, Mapping):
        return _json(tool)
    if not (callable(tool) and hasattr(tool, "__name__")):
        raise InputError(f"a tool must be a named function or a JSON schema, not {tool!r:.60}")
    function = getattr(tool, "__func__", tool)
    if not inspect.isfunction(function):
        return _json(_describe(tool))
    if function not in _schemas:
        _schemas[function] = _json(_describe(tool))
    return _schemas[function]


def _json(schema: Mapping[str, object]) -> str:
    function = schema.get("function", schema)
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]):
        raise InputError(f"a tool's schema must describe a function with a name, not {schema!r:.100}")
    hidden = "type", "strict"  # these are for a server, and a template would copy them into the prompt
    fields = {key: value for key, value in function.items() if value is not None and key not in hidden}
    fields.setdefault("description", "")
    fields.setdefault("parameters", {"type": "object", "properties": {}})
    try:
        return json.dumps({"type": "function", "function": fields}, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema of the tool {function['name']} is not JSON: {error}") from None


def _describe(function: Callable[..., object]) -> Mapping[str, object]:
    from transformers.utils import get_json_schema

    with suppress(Exception):  # it insists on a type hint and a line of docstring for each argument
        return dict(get_json_schema(function))
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError) as error:
        raise InputError(f"the tool {function.__name__} has no signature; give its JSON schema") from error
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    return {
        "name": function.__name__,
        "description": inspect.getdoc(function) or "",
        "parameters": {
            "type": "object",
            "properties": {one.name: _property(one.annotation) for one in named},
            "required": [one.name for one in named if one.default is one.empty],
        },
    }


def _property(hint: object) -> dict[str, str]:
    """`list[int] | None` is an array, whether the hint is a type or a string."""
    name = hint.__name__ if isinstance(hint, type) else str(hint)
    kind = _TYPES.get(name.partition("[")[0].partition("|")[0].strip())
    return {"type": kind} if kind else {}

"""A tool's JSON schema as a method, for frameworks that read tools from signatures and docstrings."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Literal

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}


def tool_method(
    function: dict[str, Any], call: Callable[[Any, str, dict[str, Any]], Awaitable[str]]
) -> Callable[..., Any]:
    """A method from whose signature and docstring transformers derives the tool's schema again."""
    name, schema = function["name"], function["parameters"]

    async def method(self: Any, /, **arguments: Any) -> str:
        return await call(self, name, arguments)

    parameters = [
        inspect.Parameter(
            argument,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if argument in schema.get("required", ()) else None,
            annotation=_annotation(details),
        )
        for argument, details in schema["properties"].items()
    ]
    # transformers refuses an argument that is not described.
    described = "".join(
        f"\n    {argument}: {details.get('description') or argument.replace('_', ' ')}"
        for argument, details in schema["properties"].items()
    )
    method.__name__ = method.__qualname__ = name
    method.__doc__ = (function["description"] or name) + (f"\n\nArgs:{described}" if described else "")
    method.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__signature__ = inspect.Signature([own, *parameters])  # type: ignore[attr-defined]
    return method


def _annotation(schema: dict[str, Any]) -> Any:
    if "enum" in schema:
        return Literal[tuple(schema["enum"])]
    if schema.get("type") == "array" and schema.get("items"):
        return list[_annotation(schema["items"])]  # type: ignore[misc]
    return _TYPES.get(str(schema.get("type")), Any)

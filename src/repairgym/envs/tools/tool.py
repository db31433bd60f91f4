"""Makes a tool of a typed function, and defines the `Workspace` that a tool works on."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from repairgym.conversation import usage
from repairgym.errors import InputError, RepairGymError
from repairgym.sandbox.protocol import REPO_ROOT, Sandbox

ToolFunction = Callable[..., object]

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_SECTION = re.compile(r"^(Args|Arguments|Returns|Raises|Examples?):[ \t]*$", re.MULTILINE)
_ARGUMENT = re.compile(r"^(\w+)(?: \(.*?\))?:(.*(?:\n[ \t]+.*)*)", re.MULTILINE)
_MAX_PROBLEMS = 4


class ToolError(RepairGymError):
    """A tool cannot do what the agent asked. The message becomes the reply, and the episode goes on."""


@dataclass
class Workspace:
    """One episode's sandbox and its tools' shared state. A tool asks for it by annotating a parameter."""

    sandbox: Sandbox
    _: KW_ONLY
    command_timeout: float
    """The most seconds that one command may take."""
    run_tests: Callable[..., str]
    """Runs the visible tests, all or one target, and gives the reply. See `run_visible_tests`."""
    language: str = "python"
    """The repository's language, as a recipe names it."""
    root: str = REPO_ROOT
    """The folder in which commands and relative paths start."""
    submitted: bool = False
    """A tool sets this to end the episode."""
    memory: dict[str, Any] = field(default_factory=dict)
    """Plain data that tools keep between calls. Snapshots and forks get a deep copy."""


class Tool:
    """A function that a model can call. Its docstring, with any `Args:` section, describes it."""

    def __init__(self, function: ToolFunction) -> None:
        self.name: str = getattr(function, "__name__", "")
        if not callable(function) or not _NAME.fullmatch(self.name):
            raise InputError(f"{function!r} cannot be a tool. Give a function with a plain name.")
        if inspect.iscoroutinefunction(function):
            raise InputError(f"The tool {self.name} is async. Give a plain function.")
        self._function = function
        parameters = _typed_parameters(function)
        self._injected = [p.name for p in parameters if p.annotation is Workspace]
        visible = [p for p in parameters if p.annotation is not Workspace]
        # Fields go by alias, because pydantic reserves names such as `json` and `_private`.
        self._fields = {p.name: f"field_{number}" for number, p in enumerate(visible)}
        fields: dict[str, Any] = {
            self._fields[p.name]: (
                Annotated[p.annotation, Field(alias=p.name)],
                ... if p.default is p.empty else p.default,
            )
            for p in visible
        }
        try:
            self._model: type[BaseModel] = create_model(self.name, **fields)
            arguments = self._model.model_json_schema(schema_generator=_CompactSchema)
        except PydanticUserError as error:
            raise InputError(
                f"The tool {self.name} has a parameter that JSON cannot express. "
                "Use types such as str, int, bool, list or a pydantic model."
            ) from error
        self.schema = _function_schema(self.name, inspect.getdoc(function) or "", arguments)
        self._required = arguments.get("required", [])
        self.usage = usage(self.schema["function"])

    def run(self, arguments: Mapping[str, Any], workspace: Workspace) -> str:
        """Call the function and return its reply. Invalid arguments raise `ToolError`."""
        checked = self._validate(arguments)
        values = {name: getattr(checked, field) for name, field in self._fields.items()}
        reply = self._function(**values, **dict.fromkeys(self._injected, workspace))
        return "Done." if reply is None else str(reply)

    def _validate(self, arguments: Mapping[str, Any]) -> BaseModel:
        if unknown := [name for name in arguments if name not in self._fields]:
            raise self._misuse([f"{name[:64]}: No such argument" for name in unknown])
        try:
            return self._model.model_validate(arguments)
        except ValidationError as error:
            refused = {str(problem["loc"][0]) for problem in error.errors(include_input=False)}
        # Markup gives only strings, and models write null for an argument that they mean to leave out.
        retry = {name: _decoded(value) if name in refused else value for name, value in arguments.items()}
        for name in refused.intersection(retry).difference(self._required):
            if retry[name] is None:
                del retry[name]
        try:
            return self._model.model_validate(retry)
        except ValidationError as error:
            problems = error.errors(include_input=False)
            raise self._misuse([f"{problem['loc'][0]}: {problem['msg']}" for problem in problems]) from None

    def _misuse(self, problems: list[str]) -> ToolError:
        return ToolError(f"{'. '.join(problems[:_MAX_PROBLEMS])}. Use {self.usage}.")


def _decoded(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.strip()
    try:
        return None if text in ("", "None") else json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return text


def _typed_parameters(function: ToolFunction) -> list[inspect.Parameter]:
    name = function.__name__
    try:
        parameters = list(inspect.signature(function, eval_str=True).parameters.values())
    except (NameError, ValueError) as error:
        raise InputError(
            f"The signature of the tool {name} cannot be read: {error}. "
            "Give a Python function whose types are imported at the top of its module."
        ) from error
    for parameter in parameters:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InputError(f"The tool {name} takes {parameter.name} by no name. Use named parameters.")
        if parameter.annotation is parameter.empty:
            raise InputError(f"The tool {name} has no type for {parameter.name}. Annotate it.")
    return parameters


def _function_schema(name: str, docstring: str, arguments: dict[str, Any]) -> dict[str, Any]:
    description, *parts = _SECTION.split(docstring)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    documented = inspect.cleandoc(sections.get("Args", sections.get("Arguments", "")))
    for argument, text in _ARGUMENT.findall(documented):
        if argument in arguments["properties"]:
            arguments["properties"][argument].setdefault("description", " ".join(text.split()))
    for model in (arguments, *arguments.get("$defs", {}).values()):
        model.pop("title", None)
    description = re.sub(r"(?<!\n)\n(?!\n)", " ", description.strip())
    function = {"name": name, "description": description, "parameters": arguments}
    return {"type": "function", "function": function}


class _CompactSchema(GenerateJsonSchema):
    """Leaves out what costs tokens and tells a model nothing: titles, and null for optional arguments."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        inner = schema["schema"]
        if schema.get("default", ...) is None and inner["type"] == "nullable":
            return self.generate_inner(inner["schema"])
        return super().default_schema(schema)

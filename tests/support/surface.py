"""Describes the public interface, an item a line. `python tests/support/surface.py` records additions in interface.txt.

Whatever a caller must give, or a subclass must define, is part of one line, so that to add to it is a change.
Each optional keyword, flag and member has a line of its own, so that to add one is an addition.
"""

import ast
import dataclasses
import functools
import inspect
import json
import re
import sys
import tomllib
import types
import typing
from pathlib import Path

import gymnasium as gym
import pydantic
import typer

import repairgym
from repairgym.agents.config import EpisodeConfig, RolloutConfig
from repairgym.agents.specs import load_policy
from repairgym.cli.main import app
from repairgym.datasets.exports.formats import FORMATS
from repairgym.datasets.exports.selection import Filters
from repairgym.envs.toolset import _named_toolset
from repairgym.harness.grading.rewards import _TERMS
from repairgym.inference.pipelines import load_agent
from repairgym.inference.strategies import STRATEGIES
from repairgym.inference.verifiers.specs import METHODS, _named_by
from repairgym.integrations import convert
from repairgym.integrations.mini_swe_agent import RepairGymEnvironment
from repairgym.integrations.trl import EnvironmentFactory
from repairgym.integrations.verl import RepairAgentLoop
from repairgym.mining.synthesis.synth import KINDS
from repairgym.rl.config import TrainConfig
from repairgym.sandbox.backends import NAMES
from repairgym.versions import FORMAT_VERSION

ROOT = Path(__file__).parents[2]
RECORD = ROOT / "tests/interface.txt"
HEADER = """\
# What repairgym's user docs show. It keeps working in later releases, and nothing else is promised.
# A type in <brackets> is one that you are given: its members are promised, but not its name or how it is made.
# `python tests/support/surface.py` records additions. A line changes or goes only with an upgrade step in CHANGELOG.md.
"""

ADAPTERS = (EnvironmentFactory, RepairAgentLoop, RepairGymEnvironment)
MADE_BY_USERS = {
    "Abstention",
    "Candidate",
    "CommandResult",
    "Entry",
    "Episode",
    "Limits",
    "Recipe",
    "Reply",
    "Task",
}
INTERNAL = {
    "Episode": {"add_reply", "context_error", "problem", "token_budget"},
    "Funnel": {"count"},
    "Image": {"format", "layers", "repairgym_format", "repository_layers"},
    "ImageResult": {"of"},
    "Outcome": {"kept", "of_error", "rejected"},
    "PatchEnv": {
        "driven_by_loop",
        "grade_state",
        "grading_seconds",
        "max_steps",
        "start_sandbox",
        "ungraded",
        "use_native_calls",
    },
    "Policy": {"is_reference", "needs_problem"},
    "RepairEnv": {"driven_by_loop", "grade_state", "grading_seconds", "start_sandbox", "ungraded"},
    "Reply": {"questions"},
    "StepMetrics": {"as_line", "scalars"},
    "Validation": {"fault"},
    "Task": {"counts_regressions", "location", "project", "published_image", "unlisted_security_tests"},
    "TaskList": {"only", "origin"},
    "TreeNode": {"exchange"},
    "Verdict": {"closeness"},
}
"""Members that other modules of ours use, and that therefore have no underscore."""
PARTLY_PUBLIC = {
    "EpisodeState": {"steps"},
    "TestRun": {"compile_error", "console", "crashed", "tests", "timed_out"},
}
INTERNAL_VARIABLES = {"REPAIRGYM_GUARDS_ANSWERS", "REPAIRGYM_MANY_USERS", "REPAIRGYM_RECORD"}
REPORTS = {"eval report": "eval/report.json", "select report": "chosen.report.json"}
"""Their keys are read from the stored samples, and tests/stored holds new reports to them."""
_KEYED_BY_DATA = {
    *("abstentions", "best_at_k", "by_repository", "failure_reasons", "outcomes"),
    *("pass_at_k", "scores", "tasks", "verifiers"),
}
_PROTOCOL_METHODS = {"__call__", "__enter__", "__getitem__", "__iter__", "__len__"}
_NOTHING = inspect.Parameter.empty


def recorded():
    return [line for line in RECORD.read_text("utf-8").splitlines() if line and not line.startswith("#")]


@functools.cache
def sections():
    python = _Python()
    # In this order, since each adds to the types that the last one describes.
    return {
        "Functions and classes": list(python.names()),
        "Environments": list(python.environments()),
        "Adapters": list(python.adapters()),
        "Types that you are given": list(python.given_types()),
        "Settings, as keywords or TOML. Rollout, replay, select, train and the adapters take episode settings": list(
            _settings()
        ),
        "Named choices": list(_choices()),
        "Tools, with their required parameters and then each of the others": list(_tools()),
        "Reports. A * stands for any name, and [] for any item": list(_reports()),
        "Commands": list(_commands(typer.main.get_command(app), "$ repairgym")),
        "Installation": list(_installation()),
    }


def live():
    return [line for lines in sections().values() for line in lines]


@functools.cache
def _names_in_the_docs():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    pages = [x.read_text("utf-8") for x in pages if x.stem not in ("architecture", "contributing")]
    code = " ".join(found for page in pages for found in re.findall(r"(?s)```.*?```|`[^`]+`", page))
    return set(re.findall(r"\w+", f"{code} {code.lower().replace('-', '_')}"))


def is_documented(line):
    """Whether the user docs show the member, keyword, setting or key that a line is about."""
    named = re.match(
        r"\S+\(\.\.\., (\w+)=|<?[\w-]+>?\.(\w+)|\w+ setting (\w+)|\w+ report \S*?(\w+)\W*$", line
    )
    name = named[named.lastindex] if named else ""
    return not name or name.startswith("__") or name in _names_in_the_docs()


class _Python:
    def __init__(self):
        self._given = {}

    def names(self):
        yield "repairgym.__version__"
        for name in repairgym.__all__:
            if inspect.isclass(found := getattr(repairgym, name)):
                yield from self._class(name, found)
            else:
                yield from self._function(name, found)

    def environments(self):
        tasks = repairgym.load_tasks([_SIMILARITY_ONLY])
        for name in sorted(x for x in gym.registry if x.startswith("repairgym/")):
            with gym.make(name, tasks=tasks).unwrapped as env:
                yield from _call(f"gym.make({name!r})", inspect.signature(type(env)).parameters.values())
                own = set(vars(env)) - set(dir(gym.Env)) - set(gym.Env.__annotations__)
                yield from self._members(name.partition("/")[2], type(env), own)
        with gym.make("repairgym/Patch-v0", tasks=tasks) as env:
            yield from info_lines(env)

    def adapters(self):
        for adapter in ADAPTERS:
            name = f"{adapter.__module__.removeprefix('repairgym.')}.{adapter.__name__}"
            yield from _call(name, inspect.signature(adapter).parameters.values())
            yield from self._members(adapter.__name__, adapter)

    def given_types(self):
        lines = {}
        while left := self._given.keys() - lines.keys():
            for label in left:
                lines[label] = list(self._members(label, self._given[label]))
        return [line for label in sorted(lines) for line in lines[label]]

    def _class(self, name, kind):
        bases = [x.__name__ for x in kind.__mro__[1:] if x.__name__ in (*repairgym.__all__, "Exception")]
        yield f"class {name}({', '.join(bases)})".removesuffix("()")
        if name in MADE_BY_USERS:
            yield from _call(name, (x for x in _parameters(kind) if x.name not in INTERNAL.get(name, ())))
        if issubclass(kind, repairgym.RepairGymError):
            yield f"{name}.retryable = {kind.retryable}"
            return
        needed = getattr(kind, "__abstractmethods__", ())
        if typing.Protocol in kind.__bases__:
            needed = [x for x in vars(kind) if not x.startswith("_")]
        if needed:
            yield f"your own {name} defines {', '.join(sorted(needed))}"
        yield from self._members(name, kind)

    def _members(self, label, kind, attributes=()):
        ours = [x for x in reversed(kind.__mro__) if x.__module__.startswith("repairgym.")]
        if issubclass(kind, pydantic.BaseModel):
            hints = {name: field.annotation for name, field in kind.model_fields.items()}
        else:
            hints = {name: hint for x in ours for name, hint in _hints(x, lambda x: x[0] != "_").items()}
        defined = {name: value for x in ours for name, value in vars(x).items()}
        for name in sorted({*hints, *defined, *attributes}):
            if not _is_promised(kind, name):
                continue
            value = defined.get(name)
            if inspect.isfunction(value):
                yield from self._function(f"{label}.{name}", value, skip=1)
            elif getter := getattr(value, "fget", None) or getattr(value, "func", None):
                yield f"{label}.{name}: {self._type(typing.get_type_hints(getter)['return'])}"
            else:
                yield f"{label}.{name}: {self._type(hints[name])}" if name in hints else f"{label}.{name}"

    def _function(self, name, function, skip=0):
        hints = _hints(function, lambda x: x.startswith(("return", "on_")))
        first, *others = _call(name, list(inspect.signature(function).parameters.values())[skip:])
        result = self._type(hints["return"])
        if inspect.isgeneratorfunction(getattr(function, "__wrapped__", None)):
            result = result.replace("Iterator", "ContextManager")
        yield f"{'async ' * inspect.iscoroutinefunction(function)}{first} -> {result}"
        yield from others
        for callback in (x for x in hints if x.startswith("on_")):
            arguments, _ = typing.get_args(typing.get_args(hints[callback])[0])
            yield f"{name} calls {callback}({', '.join(map(self._type, arguments))})"

    def _type(self, hint):
        """Python's own `repr` of a type differs from version to version."""
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if isinstance(hint, list):
            return f"[{', '.join(map(self._type, hint))}]"
        if origin in (typing.Annotated, typing.ClassVar):
            return self._type(arguments[0])
        if origin is typing.Literal:
            return " | ".join(map(repr, arguments))
        if origin in (typing.Union, types.UnionType):
            return " | ".join(map(self._type, arguments))
        if origin:
            return f"{origin.__name__}[{', '.join(map(self._type, arguments))}]"
        if hint in (None, type(None), ...):
            return "..." if hint is ... else "None"
        name = hint.__name__
        if not hint.__module__.startswith("repairgym.") or getattr(repairgym, name, None) is hint:
            return name
        if name.startswith("_"):
            return "object"
        assert self._given.setdefault(f"<{name}>", hint) is hint, f"Two public types are named {name}."
        return f"<{name}>"


_SIMILARITY_ONLY = {
    "instance_id": "a",
    "problem_statement": "It should be 2.",
    "patch": "--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-a = 1\n+a = 2\n",
    "context_files": [{"path": "a.py", "text": "a = 1\n"}],
}


def info_lines(env):
    """They are the same for both environments."""
    first, last = env.reset(seed=0)[1], env.unwrapped.finish()[4]
    return [*(f"every info[{x!r}]" for x in sorted(first)), *(f"last info[{x!r}]" for x in sorted(last))]


def _is_promised(kind, name):
    if kind.__name__ in PARTLY_PUBLIC:
        return name in PARTLY_PUBLIC[kind.__name__]
    is_named = not name.startswith(("_", "model_")) or name in _PROTOCOL_METHODS
    return is_named and name not in INTERNAL.get(kind.__name__, ())


def _hints(owner, wanted):
    """Only some of them, since the others may name what is imported for type checkers alone."""
    some = {name: hint for name, hint in inspect.get_annotations(owner).items() if wanted(name)}
    module = sys.modules[owner.__module__]
    return typing.get_type_hints(types.SimpleNamespace(__annotations__=some), vars(module))


def _default(field):
    return _NOTHING if field.is_required() else field.get_default(call_default_factory=True)


def _parameters(kind):
    if issubclass(kind, pydantic.BaseModel):
        keyword = inspect.Parameter.KEYWORD_ONLY
        fields = kind.model_fields.items()
        return [inspect.Parameter(x.alias or name, keyword, default=_default(x)) for name, x in fields]
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    made = {x.name: x.default_factory() for x in fields if x.default_factory is not dataclasses.MISSING}
    return [
        x.replace(default=made.get(x.name, x.default)) for x in inspect.signature(kind).parameters.values()
    ]


def _call(name, parameters, keywords_only=False):
    """A line for the positional and the required parameters, and then one for each of the others."""
    bare = [x.replace(annotation=_NOTHING) for x in parameters]
    optional = [
        x
        for x in bare
        if keywords_only
        or x.kind == x.VAR_KEYWORD
        or (x.kind == x.KEYWORD_ONLY and x.default is not _NOTHING)
    ]
    if not keywords_only:
        yield f"{name}{inspect.Signature([x for x in bare if x not in optional])}"
    yield from (f"{name}(..., {x})" for x in sorted(optional, key=lambda x: x.name))


def _settings():
    def lines(config):
        for name, field in sorted(config.model_fields.items()):
            yield f"{name} = {_default(field)!r}"
            for hint in (field.annotation, *typing.get_args(field.annotation)):
                if typing.get_origin(hint) is typing.Literal:
                    yield from (f"{name} may be {value!r}" for value in sorted(typing.get_args(hint)))

    shared = list(lines(EpisodeConfig))
    yield from (f"episode setting {line}" for line in shared)
    for name, config in (("rollout", RolloutConfig), ("train", TrainConfig)):
        yield from (f"{name} setting {line}" for line in lines(config) if line not in shared)
    yield from _call("export", inspect.signature(Filters).parameters.values(), keywords_only=True)


def _choices():
    choices = {
        "backend": NAMES,
        "export format": FORMATS,
        "policy prefix": [*_spelled_in(load_policy), *_spelled_in(load_agent)],
        "reward term": _TERMS,
        "search": STRATEGIES,
        "select method": METHODS,
        "synth kind": KINDS,
        "task format": convert.FORMATS,
        "toolset": _spelled_in(_named_toolset),
        "verifier prefix": _spelled_in(_named_by),
    }
    return (f"{what} {name!r}" for what, names in choices.items() for name in sorted(names))


def _spelled_in(function):
    """The names that it tells apart, with `case` or with `==`."""
    for node in ast.walk(ast.parse(inspect.getsource(function))):
        match node:
            case ast.MatchValue(ast.Constant(str(name))) | ast.Compare(
                _, [ast.Eq()], [ast.Constant(str(name))]
            ):
                yield name


def _tools():
    """A trained model relies on these as a program does."""
    for toolset in sorted(_spelled_in(_named_toolset)):
        with gym.make("repairgym/Repair-v0", tasks=[_SIMILARITY_ONLY], toolset=toolset).unwrapped as env:
            for tool in (x["function"] for x in env.tool_schemas):
                name, needed = (
                    f"toolset {toolset!r} has {tool['name']}",
                    tool["parameters"].get("required", []),
                )
                yield f"{name}({', '.join(needed)})"
                yield from (
                    f"{name}(..., {x})" for x in sorted(tool["parameters"]["properties"]) if x not in needed
                )


def _reports():
    samples = ROOT / f"tests/stored/v{FORMAT_VERSION}"
    for label, name in REPORTS.items():
        yield from sorted(report_lines(label, json.loads((samples / name).read_bytes())))


def report_lines(label, report):
    def paths(value, above):
        if isinstance(value, list):
            for item in value:
                yield from paths(item, f"{above}[]")
        for key, inner in value.items() if isinstance(value, dict) else ():
            yield (path := f"{above}.{'*' if above.rpartition('.')[2] in _KEYED_BY_DATA else key}")
            yield from paths(inner, path)

    return {f"{label} {path[1:]}" for path in paths(report, "")}


def _commands(command, name):
    def shown(parameter):
        if parameter.param_type_name == "argument":
            word = parameter.name.upper() + "..." * (parameter.nargs == -1)
            return word if parameter.required else f"[{word}]"
        return " | ".join(parameter.opts) + " VALUE" * (not parameter.is_flag) + "..." * parameter.multiple

    needed = [x for x in command.params if x.required or x.param_type_name == "argument"]
    yield " ".join([name, *map(shown, needed)])
    for flag in sorted((x for x in command.params if x not in needed), key=lambda x: x.opts):
        default = "" if flag.is_flag or flag.default is None else f" = {flag.default}"
        yield f"{name} [{shown(flag)}]{default}"
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        yield from _commands(inner, f"{name} {word}")


def _installation():
    files = Path(repairgym.__file__).parent.rglob("*.py")
    found = {x.decode() for file in files for x in re.findall(rb"\bREPAIRGYM_[A-Z_]+", file.read_bytes())}
    yield from (f"variable {name}" for name in sorted(found - INTERNAL_VARIABLES))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    yield from (f"extra {name}" for name in sorted(project["optional-dependencies"]))


def broken_promises(record):
    """The reason to refuse the live interface, or nothing."""
    gone = [line for line in record if line not in live()]
    return gone and (
        "Programs written for an earlier release rely on these lines of tests/interface.txt, and we promised "
        "that they would keep working. Bring them back, and add what is new beside them:\n" + "\n".join(gone)
    )


if __name__ == "__main__":
    if reason := RECORD.exists() and broken_promises(recorded()):
        sys.exit(reason)
    promised = {*recorded(), *filter(is_documented, live())}
    parts = (
        f"\n# {title}\n" + "".join(f"{line}\n" for line in lines if line in promised)
        for title, lines in sections().items()
    )
    RECORD.write_text(HEADER + "".join(parts), "utf-8")

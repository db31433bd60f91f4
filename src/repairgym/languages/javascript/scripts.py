"""What `npm test` would do: the runner with its arguments, and what compiles or checks types around it."""

import fnmatch
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any

from repairgym.languages.javascript import manifest
from repairgym.patches.budget import Budget

RUNNERS = ("vitest", "jest", "mocha", "tape")
"""Those that are packages. The fifth is `node`."""
_MANAGERS = ("npm", "yarn", "pnpm")
_IN_TURN = ("run-s", "run-p", "npm-run-all", "npm-run-all2")
_WRAPPERS = (*_MANAGERS, "npx", "env", "cross-env", "nyc", "c8", "istanbul", "covert", "node", "dotenv")
_TYPE_CHECKERS = ("tsc", "vue-tsc")
_BUILDERS = ("babel", "rollup", "esbuild", "tsup", "swc", "microbundle", "unbuild", "tshy")
_BUILD_SCRIPT = re.compile(r"(pre|post)?(build|compile|bundle)\b")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_MOST_COMMANDS = 200
_MOST_STEPS, _STEPS_A_SCRIPT = 200_000, 20
"""Characters read and compared. Scripts that only call each other could otherwise take for ever."""

_WITH_VALUE = {
    "node": r"-r|-C|--(require|import|(experimental-)?loader|conditions|env-file|test-(reporter.*|timeout"
    r"|concurrency|(name|skip)-pattern|shard|isolation|coverage-.*))",
    "tape": r"-r|-i|--(require|ignore.*)",
    "jest": r"-[ctw]|--(config|env|rootDir|roots|projects|selectProjects|reporters|maxWorkers|outputFile"
    r"|test[A-Z]\w+|setup\w+|coverage[A-Z]\w+|collectCoverageFrom|preset|shard|workerIdleMemoryLimit)",
    "vitest": r"-[crt]|--(config|root|dir|project|environment|reporter|outputFile|pool|mode|exclude|bail"
    r"|test[A-Z]\w+|shard|retry)",
    "mocha": r"-[RrOtsugfjn]|--(reporter.*|require|timeouts?|slow|ui|f?grep|jobs|file|config|opts|compilers"
    r"|extension|ignore|exclude|globals?|retries|import|loader|node-option|package|watch-.*)",
}
_LEFT_OUT = {
    "node": r"--(test|watch|experimental-test-coverage|test-(reporter.*|coverage-.*|concurrency|isolation"
    r"|only|name-pattern|shard|update-snapshots))",
    "tape": r"-i|--(ignore.*|strict|no-only)",
    "jest": r"-[ibuwto]|--(watch.*|coverage.*|collectCoverage.*|reporters|maxWorkers|outputFile|json|bail|ci"
    r"|runInBand|forceExit|updateSnapshot|onlyChanged|testNamePattern|colors?|shard)",
    "vitest": r"-[wut]|--(watch|coverage.*|reporter|outputFile.*|bail|ui|update|run|testNamePattern|shard)",
    "mocha": r"-[RObpjw]|--(reporter.*|bail|parallel|jobs|watch.*)",
}
"""Options for reports, coverage, watching, workers and stopping early."""


@dataclass(frozen=True)
class TestScript:
    __test__ = False

    runner: str = ""
    """Empty if none is known."""
    options: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    """The files, folders or globs among its arguments."""
    node_options: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    builds: tuple[str, ...] = ()
    """Commands, without the linters."""


def script_of(package: dict[str, Any]) -> TestScript:
    """The first runner that `test` reaches; or that a script with a like name does; or a declared one."""
    scripts, budget = manifest.table(package, "scripts"), Budget(_MOST_STEPS)
    others = sorted(
        (x for x in scripts if re.search(r"test|unit|spec", x)), key=lambda x: ("unit" not in x, x)
    )
    for name in dict.fromkeys(("test", *others)):
        found, builds = None, []
        for owners, words in islice(_commands(scripts, budget, name), _MOST_COMMANDS):
            program = next((_program(x) for x in words if not _is_prefix(x)), "")
            if runner := _runner_in(words):
                found = found or runner
            elif program in _TYPE_CHECKERS or (
                not found and (program in _BUILDERS or any(map(_BUILD_SCRIPT.match, owners)))
            ):
                builds.append(_as_command(words))
        if found:
            return replace(found, builds=tuple(dict.fromkeys(builds)))
    return TestScript(next((x for x in RUNNERS if x in manifest.dependencies(package)), ""))


def split_arguments(runner: str, words: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The options to keep, each with its value, and the patterns."""
    options, patterns, rest = list[str](), list[str](), iter(words)
    for word in rest:
        if not word.startswith("-"):
            patterns.append(word)
        elif word != "--":
            value = [next(rest, "")] if re.fullmatch(_WITH_VALUE[runner], word) else []
            options += [] if re.fullmatch(_LEFT_OUT[runner], word.partition("=")[0]) else [word, *value]
    return tuple(options), tuple(patterns)


def _commands(
    scripts: Mapping[str, str],
    budget: Budget,
    name: str,
    extra: Sequence[str] = (),
    owners: tuple[str, ...] = (),
) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Each simple command, after the scripts that led to it."""
    if name in owners or name not in scripts or len(owners) > 8:
        return
    for part in (f"pre{name}", name, f"post{name}"):
        if not budget.spend(_STEPS_A_SCRIPT + len(script := scripts.get(part, ""))):
            return
        commands, path = _split(script), (*owners, name, part)
        for words in commands:
            whole = [*words, *extra] if part == name and words is commands[-1] else words
            variables = [x for x in whole[: _first_program(whole)] if _ASSIGNMENT.match(x)]
            called = list(_called(scripts, budget, whole[_first_program(whole) :]))
            for other, arguments in called:
                for inner_path, inner in _commands(scripts, budget, other, arguments, path):
                    yield inner_path, [*variables, *inner]
            if not called:
                yield path, whole


def _called(
    scripts: Mapping[str, str], budget: Budget, words: Sequence[str]
) -> Iterator[tuple[str, Sequence[str]]]:
    while words and words[0] in ("nyc", "c8") and (at := [i for i, x in enumerate(words) if x in _MANAGERS]):
        words = words[at[0] :]
    plain = [x for x in words[1:] if not x.startswith("-") and x not in ("run", "run-script")]
    if words and words[0] in _IN_TURN:
        for pattern in plain:
            names = takewhile(lambda name: budget.spend(1 + len(name)), scripts)
            yield from ((name, ()) for name in names if fnmatch.fnmatchcase(name, pattern))
    elif plain and (words[0] in _MANAGERS or list(words[:2]) == ["node", "--run"]) and plain[0] in scripts:
        rest = list(words[words.index(plain[0], 1) + 1 :])
        if "--" in rest:
            rest = rest[rest.index("--") + 1 :]
        elif words[0] == "npm":  # It takes the options for its own.
            rest = plain[1:]
        yield plain[0], rest


def _split(script: str) -> list[list[str]]:
    """Without what is piped to, redirected to, or run only after a failure."""
    lexer = shlex.shlex(re.sub(r"\s\d?>&\d", "", script), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    commands: list[list[str]] = [[]]
    heeded = True
    try:
        for word in lexer:
            if word in ("&&", ";", "&"):
                commands.append([])
                heeded = True
            elif word in ("|", "||", ">", ">>", "<"):
                heeded = False
            elif heeded and word not in ("(", ")"):
                commands[-1].append(word)
    except ValueError:
        return []
    return [words for words in commands if words]


def _program(word: str) -> str:
    return re.sub(r"^_|\.c?m?js$", "", posixpath.basename(word))


def _is_prefix(word: str) -> bool:
    return word in ("env", "cross-env", "npx") or bool(_ASSIGNMENT.match(word))


def _first_program(words: Sequence[str]) -> int:
    return next((at for at, word in enumerate(words) if not _is_prefix(word)), len(words))


def _as_command(words: Sequence[str]) -> str:
    """Globs and variables are left to the shell."""
    variables = [x for x in words[: _first_program(words)] if _ASSIGNMENT.match(x)]
    kept = [*(["env", *variables] if variables else []), *words[_first_program(words) :]]
    return " ".join(x if re.fullmatch(r"[\w*$./=-]+", x) else shlex.quote(x) for x in kept)


def _runner_in(words: Sequence[str]) -> TestScript | None:
    names, first = list(map(_program, words)), _first_program(words)
    if names[first : first + 1] and names[first] not in (*_WRAPPERS, *RUNNERS, "tsx", "ts-mocha"):
        return None
    for at, name in enumerate(names[first:], first):
        runner, rest = name, list(words[at + 1 :])
        if name in ("node", "tsx") and "--test" in rest:
            runner, rest = "node", [*(["--import", "tsx"] if name == "tsx" else []), *rest]
        elif name == "ts-mocha":
            runner = "mocha"
            rest = re.sub(r"(^|\0)(-p|--project)\0[^\0]*", "", "\0".join(rest)).split("\0")
            rest = ["--require", "ts-mocha", *filter(None, rest)]
        elif name not in RUNNERS:
            continue
        if runner == "vitest" and rest[:1] in (["run"], ["watch"], ["dev"]):
            rest = rest[1:]
        before = words[names.index("node") + 1 : at] if "node" in names[:at] else ()
        pairs = (x.partition("=") for x in words[:at] if _ASSIGNMENT.match(x))
        env = tuple((key, re.sub(r"\$\{?\w+\}?", "", value)) for key, _, value in pairs)
        return TestScript(runner, *split_arguments(runner, rest), split_arguments("node", before)[0], env)
    return None

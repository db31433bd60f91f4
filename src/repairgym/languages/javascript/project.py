"""Reads a Node project: its manifest, its dependencies, what `npm test` would do, and its test files."""

import base64
import datetime
import fnmatch
import json
import os
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from repairgym.languages.documents import read_text
from repairgym.languages.interface import Relayed, basic_login
from repairgym.patches.changes import Tree
from repairgym.patches.lines import Budget

# package.json and tsconfig.json, which count as empty if they are malformed


_MAJORS = (16, 18, 20, 22, 24)
_OLDER, _NEWER = 16, 22
"""Node 17 dropped ciphers that older bundlers need, so two toolchains serve most commits."""
_NEWER_FROM = datetime.date(2022, 10, 25)
"""The day on which Node 18 became the release with long-term support."""
_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[\]}}])")
_BOUND = re.compile(r"(>=|<=|[<>^~=]?)\s*v?(\d{1,4})((?:\.[\dxX*]+)*)")


def parse(source: str) -> dict[str, Any] | None:
    """Parse a JSON object, with the comments and trailing commas that tsconfig.json may have."""
    try:
        found = json.loads(_LAST_COMMA.sub(r"\1", _COMMENT.sub(r"\1", source)))
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def read_package(files: Tree) -> dict[str, Any]:
    return parse(read_text(files, "package.json")) or {}


def table(settings: dict[str, Any], *keys: str) -> dict[str, str]:
    """Join the string entries of the objects under `keys`."""
    parts = [part for key in keys if isinstance(part := settings.get(key), dict)]
    return {name: value for part in parts for name, value in part.items() if isinstance(value, str)}


def dependencies(settings: dict[str, Any]) -> dict[str, str]:
    return table(settings, "peerDependencies", "optionalDependencies", "dependencies", "devDependencies")


def is_tsconfig(path: str) -> bool:
    return bool(re.fullmatch(r"[jt]sconfig.*\.json", posixpath.basename(path)))


def out_dirs(files: Tree) -> list[str]:
    """List the folders that tsc writes to, the deepest first."""
    found = {
        posixpath.normpath(posixpath.join(posixpath.dirname(path), folder))
        for path in filter(is_tsconfig, files)
        if (folder := table(parse(read_text(files, path)) or {}, "compilerOptions").get("outDir"))
    }
    return sorted(found, reverse=True)


def node_major(files: Tree, date: datetime.date, least: int = 0) -> int:
    """Choose the usual major version for the date, or the nearest that `engines` allows."""
    usual = max(least, _OLDER if date < _NEWER_FROM else _NEWER)
    wanted = table(read_package(files), "engines").get("node", "")
    allowed = [major for major in _MAJORS if major >= least and allows(wanted, major)]
    return min(allowed, key=lambda major: abs(major - usual), default=usual)


def allows(versions: str, major: int) -> bool:
    """Tell whether a range of versions holds a late release of `major`."""
    spans = (re.sub(r"(\S+)\s+-\s+", r">=\1 <=", part) for part in versions.split("||"))
    return any(all(_is_within(major, *bound) for bound in _BOUND.findall(span)) for span in spans)


def _is_within(major: int, operator: str, number: str, rest: str) -> bool:
    bound = int(number)
    if operator == ">":
        return major > bound or (major == bound and rest[1:2].isdigit())
    return {">=": major >= bound, "<=": major <= bound, "<": major < bound}.get(operator, major == bound)


# Installing dependencies


_NPM_LOCKS = ("package-lock.json", "npm-shrinkwrap.json")
_AT_THE_ROOT = re.compile(
    r"package(-lock)?\.json|npm-shrinkwrap\.json|yarn\.lock|pnpm-(lock|workspace)\.yaml|\.pnpmfile\.cjs"
    r"|\.(npm|yarn)rc(\.yml)?|\.yarn/(releases|plugins|patches)/.*|patches/.*\.patch"
)
_PEERS_FROM = datetime.date(2021, 2, 2)
"""The day of npm 7, the first to install peer dependencies and to refuse those in conflict."""
_PNPM_BY_LOCK = {"5.3": "6", "5.4": "7", "6.0": "8", "6.1": "8"}
_USER_SETTING = re.compile(
    r"(@.+:)?registry|//.+|_auth.*|(https-|no)?proxy|always-auth|strict-ssl|ca|cafile|fetch-.+|maxsockets"
)
_LONGEST_VARIABLE = 120_000
# The project's own scripts need its sources, which are not there yet. Those of its dependencies do run.
_WITHOUT_SCRIPTS = """node -e '
const fs = require("fs");
for (const file of process.argv.slice(1)) {
  try {
    const settings = JSON.parse(fs.readFileSync(file, "utf8").trim());
    fs.writeFileSync(file, JSON.stringify({ ...settings, scripts: {} }));
  } catch (error) {}
}' --"""
# A launcher in sh drops the variables whose names hold a scope or a host.
_LOGINS = r"""env | sed -nE 's#^npm_config_([@/])#\1#p' > /tmp/npmrc
export npm_config_userconfig=/tmp/npmrc"""
# npm does this by itself.
_YARN_LOCK_TO_MIRROR = r"""[ -z "$YARN_REGISTRY" ] ||
  sed -Ei "s#https?://registry\.(npm|yarn)[a-z]+\.[a-z]+/#${YARN_REGISTRY%/}/#" yarn.lock"""
# These name the user's mirror.
_FORGET = "rm -f node_modules/{.package-lock.json,.yarn-integrity,.modules.yaml,.pnpm/lock.yaml}"


def manifests(files: Tree) -> tuple[str, ...]:
    """List the files that installing needs, with those of workspaces and local dependencies."""
    package = read_package(files)
    specs = dependencies(package).values()
    local = {posixpath.normpath(x[5:]) for x in specs if x.startswith(("file:", "link:"))}
    has_workspaces = "workspaces" in package or "pnpm-workspace.yaml" in files

    def is_needed(path: str) -> bool:
        folder, name = posixpath.split(path)
        if name == "package.json" and "node_modules" not in folder and (has_workspaces or folder in local):
            return True
        return path in local or bool(_AT_THE_ROOT.fullmatch(path))

    return tuple(filter(is_needed, files))


def fetch_script(files: Tree, date: datetime.date) -> str:
    """Give the script that installs dependencies with the project's own manager. It may be empty."""
    packages = [path for path in manifests(files) if posixpath.basename(path) == "package.json"]
    if not any(dependencies(parse(read_text(files, x)) or {}) for x in packages):
        return ""
    without_scripts = f"{_WITHOUT_SCRIPTS} {shlex.join(packages)}"
    return "\n".join([_LOGINS, without_scripts, *_install(files, date), _FORGET])


def _install(files: Tree, date: datetime.date) -> list[str]:
    declared = re.match(r"(npm|yarn|pnpm)@(\d[\w.-]*)", str(read_package(files).get("packageManager")))
    name, version = declared.groups() if declared else ("", "")
    has_npm_lock = any(lock in files for lock in _NPM_LOCKS)
    if "pnpm-lock.yaml" in files and name in ("", "pnpm"):
        lock = re.search(r"lockfileVersion: '?([\d.]+)", read_text(files, "pnpm-lock.yaml"))
        version = version or _PNPM_BY_LOCK.get(lock[1] if lock else "", "9")
        return [_get("pnpm", f"pnpm@{version}"), "pnpm install --frozen-lockfile --store-dir /tmp/pnpm"]
    if "yarn.lock" in files and (name == "yarn" or not (name or has_npm_lock)):
        if "__metadata:" not in read_text(files, "yarn.lock"):
            install = "yarn install --pure-lockfile --ignore-engines --non-interactive"
            return [_get("yarn", "yarn@1"), _YARN_LOCK_TO_MIRROR, install]
        return [_get("yarn", f"@yarnpkg/cli-dist@{version or 3}"), "yarn install"]
    peers = " --legacy-peer-deps" if date < _PEERS_FROM else ""
    dated = f"npm install --no-save --before={date + datetime.timedelta(days=1)}{peers}"
    # A lock file is often behind its package.json.
    return [f"npm ci{peers} || {dated}" if has_npm_lock else dated]


def _get(program: str, package: str) -> str:
    return f"command -v {program} >/dev/null || npm install --global {shlex.quote(package)}"


def user_settings(ca_file: str) -> dict[str, str]:
    """Give variables for all three package managers, from the user's .npmrc and environment."""
    variables = {x[11:]: y for x, y in os.environ.items() if x.lower().startswith("npm_config_")}
    given = {x if x.startswith("//") else re.sub(r"(?<=.)_", "-", x.lower()): y for x, y in variables.items()}
    saved: dict[str, str] = {}
    with suppress(OSError, RuntimeError):
        saved = _read_npmrc(Path(given.get("userconfig") or "~/.npmrc").expanduser().read_bytes())
    settings = {key: value for key, value in (saved | given).items() if _USER_SETTING.fullmatch(key)}
    with suppress(OSError, KeyError):  # The sandbox does not have that file.
        certificates = Path(settings.pop("cafile")).read_text("ascii", "ignore")
        settings |= {"ca": certificates} if len(certificates) < _LONGEST_VARIABLE else {}
    env = {f"npm_config_{key if ':' in key else key.replace('-', '_')}": x for key, x in settings.items()}
    if registry := settings.get("registry"):
        env |= dict.fromkeys(("YARN_REGISTRY", "YARN_NPM_REGISTRY_SERVER"), registry)
    return env | {
        "NODE_EXTRA_CA_CERTS": ca_file,
        "npm_config_offline": "false",
        "YARN_CACHE_FOLDER": "/tmp/yarn",
    }


def relayed(env: Mapping[str, str], relay: str) -> Relayed:
    """Keep npm's logins, proxies and certificates on the host."""
    on_host = re.compile(r"npm_config_(//.+|_auth.*|(https_|no)?proxy|always_auth|ca)")
    kept = {name[11:]: value for name, value in env.items() if on_host.fullmatch(name)}
    registries = [value for name, value in env.items() if re.fullmatch(r"npm_config_(@.+:)?registry", name)]

    def login(prefix: str) -> str:
        token, basic, user, password = (
            kept.get(prefix + x) for x in ("_authToken", "_auth", "username", "_password")
        )
        if token := token or kept.get(f"{prefix}_authtoken"):
            return f"Authorization: Bearer {token}"
        with suppress(ValueError):
            if user and password and not basic:
                return basic_login(user, base64.b64decode(password).decode(errors="surrogateescape"))
        return f"Authorization: Basic {basic}" if basic else ""

    logins = {env.get("npm_config_registry", "https://registry.npmjs.org/"): login("")} if login("") else {}
    for place in dict.fromkeys(name.rpartition(":")[0] for name in kept if name.startswith("//")):
        # A project's own .npmrc or lock file may name a registry that the user has only a login for.
        host = place[2:].partition("/")[0]
        named = (x for x in map(urlsplit, registries) if x.netloc.rpartition("@")[2] == host)
        logins[f"{next((x.scheme for x in named), 'https')}:{place}"] = login(f"{place}:")
    proxies = ("npm_config_proxy", "npm_config_https_proxy", "YARN_HTTP_PROXY", "YARN_HTTPS_PROXY")
    return Relayed(
        {name: value for name, value in env.items() if not on_host.fullmatch(name)},
        dict.fromkeys(proxies, relay) | {"NODE_USE_ENV_PROXY": "1"},
        logins,
        proxy=next((x for x in (kept.get("https_proxy"), kept.get("proxy")) if x and "://" in x), ""),
        certificates=kept.get("ca", "").replace("\\n", "\n"),
        verify=env.get("npm_config_strict_ssl") != "false",
    )


def _read_npmrc(data: bytes) -> dict[str, str]:
    source = data.decode("utf-8-sig", "replace")
    found = {}
    for line in source.replace("\0", "").splitlines():
        expanded = re.sub(r"\$\{(\w+)\??\}", lambda name: os.environ.get(name[1], ""), line)
        if setting := re.fullmatch(r"""([^#;=\s]+)\s*=\s*(?:"(.*)"|'(.*)'|([^#;]*).*)""", expanded.strip()):
            found[setting[1]] = (setting[2] or setting[3] or setting[4] or "").strip()
    return found


# What `npm test` would do


RUNNERS = ("vitest", "jest", "mocha", "tape")
"""The runners that are packages. Node's own is called `node`."""
_MANAGERS = ("npm", "yarn", "pnpm")
_IN_TURN = ("run-s", "run-p", "npm-run-all", "npm-run-all2")
_WRAPPERS = (*_MANAGERS, "npx", "env", "cross-env", "nyc", "c8", "istanbul", "covert", "node", "dotenv")
_TYPE_CHECKERS = ("tsc", "vue-tsc")
_BUILDERS = ("babel", "rollup", "esbuild", "tsup", "swc", "microbundle", "unbuild", "tshy")
_BUILD_SCRIPT = re.compile(r"(pre|post)?(build|compile|bundle)\b")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_MOST_COMMANDS = 200
_MOST_STEPS, _STEPS_A_SCRIPT = 200_000, 20
"""A bound on the characters read and compared, since scripts can call each other without end."""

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
    """The runner's name. It is empty if none is known."""
    options: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    """The files, folders or globs among its arguments."""
    node_options: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    builds: tuple[str, ...] = ()
    """The commands that compile or check types, without the linters."""


def script_of(package: dict[str, Any]) -> TestScript:
    """Find the first runner that `test` reaches, or a script with a like name does, or a declared one."""
    scripts, budget = table(package, "scripts"), Budget(_MOST_STEPS)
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
    return TestScript(next((x for x in RUNNERS if x in dependencies(package)), ""))


def split_arguments(runner: str, words: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Split a runner's words into the options to keep, each with its value, and the patterns."""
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
    """Yield each simple command of a script, after the names of the scripts that led to it."""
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
    """Split a script into commands, without what is piped to, redirected to, or run only on failure."""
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
    """Join words into a command. Globs and variables are left to the shell."""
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


# Test files and runner settings


JAVASCRIPT, TYPESCRIPT = (".js", ".mjs", ".cjs", ".jsx"), (".ts", ".mts", ".cts", ".tsx")
CODE = (*JAVASCRIPT, *TYPESCRIPT)
TEST_FOLDER = re.compile(r"(?<![^/])(tests?|__(tests?|fixtures|mocks|snapshots)__)/|^spec/")
DEFINES_TESTS = r"""(^|[^.\w])(x?describe|it|test|suite|context|specify|tape)(\.\w+)*\s*[(`]|node:test"""
"""This and the patterns below are also read by Node."""
_SUFFIX = r"\.[cm]?[jt]sx?"
_NAMED = rf"(.*/)?(tests?|test[_-][^/]*|[^/]*[._-](tests?|spec)){_SUFFIX}"
_USUAL_FILES = {
    "node": rf"(?!.*\.d\.ts$)({_NAMED}|(.*/)?test/.*{_SUFFIX})",
    "jest": rf"(.*/)?__tests__/.*{_SUFFIX}|(.*[./])?(test|spec){_SUFFIX}",
    "vitest": rf".*\.(test|spec){_SUFFIX}",
    "mocha": rf"{_NAMED}|test/.*{_SUFFIX}",
    "tape": rf"{_NAMED}|tests?/[^/]*{_SUFFIX}",
}
_RUNNER_CONFIG = re.compile(
    r"(jest|vitest)([.-][\w.-]+)?[.-](config|setup|workspace|projects)\b.*|\.mocharc\b.*|mocha\.opts"
    r"|vite\.config\..*"
)
_OTHER_HOOK = re.compile(
    r"\.babelrc.*|babel\.config\..*|\.swcrc|node\.config\.json|.*\.(snap|snapshot|tsbuildinfo)"
    r"|\.(npm|yarn)rc(\.yml)?"
)
_LOADED = re.compile(
    r"\b(?:setup\w+|global(?:Setup|Teardown)|test(?:Environment|Runner|Sequencer)|snapshot\w+|resolver"
    r"""|require|import|file)["']?\s*:\s*(\[[^\]]{0,2000}|(?:\s*- .*)+|["'][^"']*|\S*)"""
    r"|(?:--require|--file|-r)[ =](\S+)"
)
"""A setting's value in JavaScript, JSON or YAML, or an option's in mocha.opts."""
_PACKAGE_SETTINGS = ("name", "jest", "mocha", "vitest", "babel")
"""`name` is among them because a package can import itself by it, in place of the assertions' library."""


def is_named_like_a_test(path: str) -> bool:
    return bool(re.fullmatch(_NAMED, path))


def is_test(path: str) -> bool:
    return bool(TEST_FOLDER.search(path)) or is_named_like_a_test(path) or ".test-d." in path


def may_define_tests(path: str) -> bool:
    is_data = re.search(r"(?<![^/])_*(fixtures?|mocks|node_modules)_*/|[.-]d\.[cm]?ts$", path)
    return path.endswith(CODE) and is_test(path) and not is_data


def defines_tests(files: Tree, path: str) -> bool:
    return may_define_tests(path) and bool(re.search(DEFINES_TESTS, read_text(files, path), re.MULTILINE))


def is_hook(path: str) -> bool:
    *folders, name = path.split("/")
    in_a_hook_folder = not {"node_modules", "__mocks__", "__snapshots__"}.isdisjoint((*folders, name))
    return in_a_hook_folder or bool(_RUNNER_CONFIG.fullmatch(name) or _OTHER_HOOK.fullmatch(name))


def runner_settings(path: str, data: bytes) -> object:
    settings = parse(data.decode("utf-8-sig", "replace")) if data else {}
    if settings is None:
        return data
    if not is_tsconfig(path):
        return script_of(settings), [settings.get(key) for key in _PACKAGE_SETTINGS]
    options = settings.get("compilerOptions")
    if isinstance(options, dict):  # A fix may need a newer built-in.
        settings["compilerOptions"] = {x: y for x, y in options.items() if x not in ("lib", "target")}
    return bool(data), settings


def set_up_files(files: Tree, script: TestScript) -> Iterator[str]:
    """Yield the files that the script and the runner's settings load before the tests."""
    package = read_package(files)
    named = list(_existing(files, (x.rpartition("=")[2] for x in (*script.options, *script.node_options))))
    configs = [x for x in files if _RUNNER_CONFIG.fullmatch(posixpath.basename(x)) or x in named]
    texts = {path: read_text(files, path) for path in configs}
    texts["package.json"] = repr([package.get("jest"), package.get("mocha")])
    yield from (path for path in named if path != "package.json")
    for path, text in texts.items():
        values = " ".join(map("".join, _LOADED.findall(text))).replace("<rootDir>", ".")
        words = re.findall(r"[\w@./-]+", values)
        yield from _existing(files, [*words, *(posixpath.join(posixpath.dirname(path), x) for x in words)])


def _existing(files: Tree, words: Iterable[str]) -> Iterator[str]:
    """Yield the files that `require` would find for `words`."""
    endings = ("", *CODE, "/index.js", "/index.ts")
    return (x for word in words for ending in endings if (x := posixpath.normpath(word) + ending) in files)


def files_pattern(script: TestScript) -> str:
    """Give a pattern for the files that the script runs. Jest and Vitest find the files themselves."""
    if not script.patterns or script.runner in ("jest", "vitest"):
        return f"^({_USUAL_FILES[script.runner]})$"
    globs = (_glob(posixpath.normpath(pattern)) for pattern in script.patterns)
    return rf"^(?=.*{_SUFFIX}$)(?!.*\.d\.ts$)({'|'.join(globs)})(/.*|{_SUFFIX})?$"


def _glob(pattern: str) -> str:
    def translated(match: re.Match[str]) -> str:
        if choices := match[1] or match[2]:
            return f"({'|'.join(map(_glob, re.split('[,|]', choices)))})"
        wild = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
        return wild.get(match[0]) or re.sub(r"[]\[\\^$.+(){}|]", r"\\\g<0>", match[0])

    return ".*" if pattern == "." else re.sub(r"\{([^{}]+)\}|[@+]\(([^()]+)\)|\*\*/?|.", translated, pattern)

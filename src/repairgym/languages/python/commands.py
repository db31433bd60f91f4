"""Gives the shell commands that turn a recipe into layers, and that install a patch's entry points."""

import datetime
import json
import posixpath
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from repairgym.languages.python.project import Project, lines, table
from repairgym.languages.python.pytest_runner import in_sandbox_file
from repairgym.languages.python.requirements import requirement_name
from repairgym.languages.runner import Edited
from repairgym.patches.changes import Blob, Tree

ENV = {
    "PYTHONHASHSEED": "0",
    # All bytecode is made at build time, and checked against its source's hash on import.
    "PYTHONDONTWRITEBYTECODE": "1",
}
BUILD_TOOLS = ("uv",)
WHEELS = "/tmp/wheels"
RUNNER = "pytest>=3.10"
RUNNER_DATE = datetime.date(2018, 11, 12)
"""The last day of pytest 3, which has all that our driver needs and still runs the oldest suites."""
EDITABLE_INSTALLS = datetime.date(2023, 1, 1)
"""By this day every common build backend could make editable installs."""
DEVELOP = (
    """PIP_NO_INDEX=1 python -c 'import runpy, setuptools, sys; sys.argv[0] = "setup.py"; """
    """runpy.run_path("setup.py", run_name="__main__")' -q develop --no-deps"""
)
"""Importing setuptools first gives `develop` to a project that only uses distutils.

With an index, setuptools would fetch today's release of any build requirement that is missing.
"""

_SETUPTOOLS_DATE = datetime.date(2020, 12, 1)
"""Late enough for uv to drive it, and early enough to accept what old projects pass to it."""
_EARLIEST = {"setuptools": _SETUPTOOLS_DATE, "wheel": _SETUPTOOLS_DATE, "pandas": datetime.date(2019, 7, 19)}
"""uv cannot read the metadata of pandas before 0.25, and would go back to a release of 2013."""
_VERSION_VARIABLES = (
    *("SETUPTOOLS_SCM_PRETEND_VERSION", "PBR_VERSION", "PDM_BUILD_SCM_VERSION", "PDM_PEP517_SCM_VERSION"),
    *("POETRY_DYNAMIC_VERSIONING_BYPASS", "UV_DYNAMIC_VERSIONING_BYPASS"),
)
_SITE_PACKAGES = "$(python -c 'import sysconfig; print(sysconfig.get_path(\"purelib\"))')"
_NEVER_IMPORTED = r"/site-packages/(pip/|.+/tests/|pygments/lexers/(?!(__init__|_mapping|python|diff)\.py))"
"""Tests do not import pip, packages' own tests or most lexers, which are half the time of compiling."""
_IN_PARALLEL = 'xargs -r0 -n 500 -P "$(nproc)"'
"""compileall's own workers would get every file of the tree, one at a time."""
_QUIETLY = ">/dev/null 2>&1 || true"
_BUILD_ENV = {
    "UV_SYSTEM_PYTHON": "1",
    "UV_PYTHON_DOWNLOADS": "never",
    "UV_LINK_MODE": "copy",
    "UV_NO_PROGRESS": "1",
}

_PACKAGING = ("pyproject.toml", "setup.cfg", "setup.py")
_PLUGINS_OF_THE_RUNNER = "pytest11"
_ENTRY = re.compile(r"([\w.][\w.+-]*) *= *([\w.]+(?: *: *[\w.]+)?(?: *\[[\w, -]*\])?)")
_MOST = 500


def end_of(date: datetime.date) -> str:
    return f"{date}T23:59:59Z"


def _as_of(date: datetime.date, late: Mapping[str, datetime.date]) -> str:
    dates = {name: max(date, earliest) for name, earliest in _EARLIEST.items()} | dict(late)
    exceptions = (f"--exclude-newer-package {name}={end_of(day)}" for name, day in dates.items())
    return f"--exclude-newer {end_of(date)} {' '.join(exceptions)}"


def only_published_later(output: str) -> dict[str, datetime.date]:
    """Read from uv's refusal the packages that have no release by the date, or are pinned to a later one."""
    said = " ".join(output.split())
    hints = re.findall(r"`([\w.-]+)` was filtered by [^:]*:.*? published at (\d{4}-\d\d-\d\d)", said)
    absent = re.findall(r"there (?:are no versions of ([\w.-]*\w)|is no version of ([\w.-]+)==)", said)
    return {name: datetime.date.fromisoformat(day) for name, day in hints if any(name in x for x in absent)}


def build_env() -> dict[str, str]:
    """Give the variables for builds. Light optimisation halves the time for a dependency with no wheel."""
    return _BUILD_ENV | {"CPPFLAGS": "-O1 -g0"}


def install_env(date: datetime.date, version: str | None) -> dict[str, str]:
    """Give the variables for the project's own install alone, since a dependency would take `version`."""
    versions = dict.fromkeys(_VERSION_VARIABLES, version) if version else {}
    return _BUILD_ENV | versions | {"UV_EXCLUDE_NEWER": end_of(max(date, EDITABLE_INSTALLS))}


def _list_modules(folder: str, only: str = "") -> str:
    """List the modules in `folder`, or `only` those that pass these tests of `find`."""
    return f"""\nfind "{folder}" -name __pycache__ -prune -o -name '*.py' {only} -print0 > /tmp/modules"""


def _compile_bytecode(folder: str, leave_out: str = "", only: str = "") -> str:
    """Give a script that compiles bytecode, and goes on past errors, since test data often holds some.

    Python 3.6 can only check bytecode by time, so its sources first get the date that a layer gives them.
    """
    exception = f"-x {shlex.quote(leave_out)}" if leave_out else ""
    command = f"{_IN_PARALLEL} python -m compileall -qq -l {exception}"
    return f"""{_list_modules(folder, only)}
if python -c 'import sys; sys.exit(sys.version_info < (3, 7))'; then
  {command} --invalidation-mode checked-hash < /tmp/modules
else
  find "{folder}" -name '*.py' -newermt 2000-01-03 -exec touch -h -d 2000-01-01T00:00Z {{}} +
  {command} < /tmp/modules
fi {_QUIETLY}"""


def _compile_new_packages(leave_out: str = "") -> str:
    """Compile only the new modules. Otherwise the layer would hold the bytecode of all."""
    return _compile_bytecode(_SITE_PACKAGES, leave_out, "-newermt 2000-01-03")


def prepare_toolchain() -> str:
    guard = shlex.quote(in_sandbox_file("fresh_bytecode.py").decode())
    ensurepip = shlex.quote(in_sandbox_file("ensure_pip.py").decode())
    return f"""
site={_SITE_PACKAGES}
[ ! -d "$site/../ensurepip" ] || printf %s {ensurepip} > "$site/../ensurepip/__main__.py"
printf %s {guard} > "$site/_fresh_bytecode.py"
echo 'import _fresh_bytecode' > "$site/_fresh_bytecode.pth"
{_compile_bytecode("${site%/*}")}"""


def lock(
    requirements: Iterable[str],
    date: datetime.date,
    late: Mapping[str, datetime.date],
    output: str,
    wheels_only: Iterable[str],
) -> str:
    """Give the command that locks `requirements`. Versions already in `output` are kept where they fit."""
    options = f"--no-header --annotation-style line --no-sources --quiet {_as_of(date, late)}"
    options += "".join(f" --only-binary {shlex.quote(name)}" for name in wheels_only)
    return f"printf '%s\\n' {shlex.join(requirements)} | uv pip compile {options} - -o {output} >/dev/null"


def locked_dependencies(output: str) -> dict[str, tuple[str, ...]]:
    """Read each pin from uv's output, with the names of the packages that need it. Paths are left out."""
    rows = (line.partition("# via") for line in output.splitlines())
    return {
        pin.strip(): tuple(re.findall(r"(?:^|,) ([\w.-]+)", via))
        for pin, _, via in rows
        if pin.strip() and not pin.strip().startswith(("#", "-e", ".")) and "file://" not in pin
    }


def install_locked(
    dependencies: Iterable[str], date: datetime.date, late: Mapping[str, datetime.date]
) -> str:
    return f"printf '%s\\n' {shlex.join(dependencies)} | uv pip install --no-deps {_as_of(date, late)} -r -"


def build_wheel(pin: str, date: datetime.date, late: Mapping[str, datetime.date]) -> str:
    """Give the script that puts a package's wheel into `WHEELS`. uv makes one only in order to install it."""
    pattern = shlex.quote(f"*/sdists-*/{requirement_name(pin)}/*.whl")
    return f"""{install_locked([pin], date, late)} --target /tmp/installed
mkdir {WHEELS}
find "$(uv cache dir)" -name src -prune -o -type f -path {pattern} -exec cp -t {WHEELS} {{}} +"""


def uninstall(names: Sequence[str]) -> str:
    return f"\nuv pip uninstall {shlex.join(names)}" if names else ""


def compile_packages() -> str:
    """Compile the modules that are new in this step. Those of a lower layer would be stored twice."""
    return _compile_new_packages(_NEVER_IMPORTED)


def unbundle(sources: Iterable[str]) -> str:
    """Replace packaging tools' copies of a module with links to the repository's: they may hold the fix."""
    return "".join(
        f"""
for tool in pip/_vendor setuptools/_vendor pkg_resources/_vendor wheel/vendored; do
  copy="{_SITE_PACKAGES}/$tool/"{shlex.quote(path.rpartition("/")[2])}
  if [ -e "$copy" ] && [ ! -L "$copy" ]; then rm -r "$copy"; ln -s {shlex.quote(path)} "$copy"; fi
done"""
        for path in sources
    )


def add_to_path(folder: str) -> str:
    return f'echo "$PWD"/{shlex.quote(folder)} >> "{_SITE_PACKAGES}/_repository.pth"'


def install_by_path(source_folder: str) -> str:
    """Install the metadata and scripts, but use the repository's modules, without an editable install."""
    return f"""\
uv pip install --no-deps --prefix /tmp/installed .
cp -r /tmp/installed/lib/*/site-packages/*.dist-info "{_SITE_PACKAGES}"
[ ! -d /tmp/installed/bin ] || cp -r /tmp/installed/bin/. "$(dirname "$(command -v python)")"
{add_to_path(source_folder)}"""


def in_folder(folder: str, command: str) -> str:
    return f"(\ncd ./{shlex.quote(folder)}\n{command}\n)" if folder else command


def finish_snapshot(program: str, listing: str, *, large: bool) -> str:
    """Give the script that runs `compile_snapshot.py`, and rewrites the tests' assertions ahead of time.

    Rewriting uses pytest's private functions. Where that fails, tests are only slower to start. A task of a
    large project runs few of its tests, so those are left until they run.
    """
    left_out = shlex.quote("/(tests|docs?|examples|benchmarks)/" if large else "")
    command = f"{_IN_PARALLEL} python -S {program} {listing} {left_out} < /tmp/modules {_QUIETLY}"
    script = f"{_list_modules('$PWD')}\n{command}{_compile_new_packages()}"
    rewrite = shlex.quote(in_sandbox_file("rewrite_tests.py").decode())
    return script if large else f"{script}\npython -c {rewrite} {_QUIETLY}"


def entry_points(project: Project) -> dict[str, dict[str, str]]:
    """Read the entry points that the project's files spell out, by group and name."""
    declared, poetry = table(project.pyproject, "project"), table(project.pyproject, "tool", "poetry")
    places = [
        table(project.setup_py, "entry_points"),
        table(project.setup_cfg, "options.entry_points"),
        table(poetry, "plugins") | {"console_scripts": poetry.get("scripts")},
        table(declared, "entry-points"),
        {"console_scripts": declared.get("scripts"), "gui_scripts": declared.get("gui-scripts")},
    ]
    found: dict[str, dict[str, str]] = {}
    for group, members in islice((pair for place in places for pair in place.items()), _MOST):
        if group == _PLUGINS_OF_THE_RUNNER or not re.fullmatch(r"\w[\w.-]*", group):
            continue
        for entry in filter(None, map(_ENTRY.fullmatch, _entries(members))):
            found.setdefault(group, {})[entry[1]] = entry[2]
    return found


def _entries(members: object) -> list[str]:
    """List a group's `name = target` lines, within bounds: a patch's setup.py can repeat one long text."""
    if isinstance(members, str):
        members = members[: _MOST * 100].splitlines()
    if isinstance(members, dict):
        members = [
            f"{x[:_MOST]}={y[:_MOST]}" for x, y in islice(table(members).items(), _MOST) if isinstance(y, str)
        ]
    return lines(
        [x[:_MOST] for x in members[:_MOST] if isinstance(x, str)] if isinstance(members, list) else []
    )


def update_script(before: Tree, edits: Mapping[str, Blob | None]) -> str:
    """Give the script that applies `edits` to the installed entry points, without the network."""
    folders = {posixpath.dirname(x) for x in edits if posixpath.basename(x) in _PACKAGING and x in before}
    commands = []
    for folder in sorted(folders):
        project = Project(before, folder)
        old, new = entry_points(project), entry_points(Project(Edited(before, edits), folder))
        if project.name and old != new:
            program = in_sandbox_file("set_entry_points.py").decode()
            commands.append(shlex.join(["python", "-I", "-c", program, json.dumps([project.name, old, new])]))
    return "\n".join(commands)

"""The shell commands and environment that turn a recipe into layers. They run in build sandboxes."""

import datetime
import shlex

from repairgym.languages.python.pytest_runner import in_sandbox_file

ENV = {
    "PYTHONHASHSEED": "0",
    # All bytecode is made at build time, and checked against its source's hash on import.
    "PYTHONDONTWRITEBYTECODE": "1",
}
BUILD_TOOLS = ("uv",)

_EDITABLE_INSTALLS = datetime.date(2023, 1, 1)
"""By this day every common build backend could make editable installs."""
_SITE_PACKAGES = "$(python -c 'import sysconfig; print(sysconfig.get_path(\"purelib\"))')"
_BUILD_ENV = {
    "UV_SYSTEM_PYTHON": "1",
    "UV_PYTHON_DOWNLOADS": "never",
    "UV_LINK_MODE": "copy",
    "UV_NO_PROGRESS": "1",
}


def build_env(date: datetime.date | None = None, version: str | None = None) -> dict[str, str]:
    env = dict(_BUILD_ENV)
    if date:
        env["UV_EXCLUDE_NEWER"] = f"{date}T23:59:59Z"
    if version:  # The snapshot has no tags to take it from.
        env |= {"SETUPTOOLS_SCM_PRETEND_VERSION": version, "PBR_VERSION": version}
    return env


def install_env(date: datetime.date, version: str | None) -> dict[str, str]:
    return build_env(max(date, _EDITABLE_INSTALLS), version)


def compile_bytecode(folder: str) -> str:
    """Files that do not compile are no reason to stop: test data often holds some."""
    return (
        f'python -m compileall -qq -j 0 --invalidation-mode checked-hash "{folder}" >/dev/null 2>&1 || true'
    )


def prepare_toolchain() -> str:
    guard = shlex.quote(in_sandbox_file("fresh_bytecode.py").decode())
    return f"""
site={_SITE_PACKAGES}
printf %s {guard} > "$site/_fresh_bytecode.py"
echo 'import _fresh_bytecode' > "$site/_fresh_bytecode.pth"
{compile_bytecode("${site%/*}")}"""


def lock(requirements: tuple[str, ...], output: str) -> str:
    lines = shlex.join(requirements)
    return f"printf '%s\\n' {lines} | uv pip compile --no-header --no-annotate --quiet - > {output}"


def locked_dependencies(output: str) -> tuple[str, ...]:
    """Without the project itself: an installed copy, old or new, must not stand beside the repository."""
    lines = (line.strip() for line in output.splitlines())
    return tuple(
        line for line in lines if line and not line.startswith(("#", "-e", ".")) and "file://" not in line
    )


def install_locked(dependencies: tuple[str, ...]) -> str:
    return f"""
printf '%s\\n' {shlex.join(dependencies)} | uv pip install --no-deps -r -
{compile_bytecode(_SITE_PACKAGES)}"""


def finish_snapshot() -> str:
    """Rewriting uses pytest's private functions. Where that fails, tests are only slower to start."""
    rewrite = shlex.quote(in_sandbox_file("rewrite_tests.py").decode())
    return f"""
{compile_bytecode("$PWD")}
{compile_bytecode(_SITE_PACKAGES)}
python -c {rewrite} >/dev/null 2>&1 || true"""

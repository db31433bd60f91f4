"""Starts a recipe's `services`: the servers that tests need, inside the sandbox.

`services.sh` does the work. It is part of the script that runs before tests in a fresh sandbox, so it also
travels in exported tasks. A sandbox that lives for many commands is wrapped in `SandboxWithServices`.
"""

import re
import shlex
import signal
from collections.abc import Mapping
from importlib import resources

from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import (
    CommandResult,
    Sandbox,
    SandboxWrapper,
)
from repairgym.task import Recipe

_FOLDER = f"{RUN_DIR}/services"
_PROGRAM = (resources.files(__package__) / "services.sh").read_text("utf-8")
_SECONDS_TO_START = 120
_FAILED = 128 + signal.SIGTERM
"""A run that ends with this status is tried again and never stored, since the machine may be at fault."""
_EXPORT = r"""export(?:[ \t]+\w+=(?:'[^']*'|"(?:[^"\\]|\\.)*+"|\$\([^()]*\)|[^\s;&|'"])*+)++"""
_ONLY_EXPORTS = re.compile(rf"(?:\s|#.*)*+(?:{_EXPORT}(?:[\s;]|&&|#.*)*+)++")


def service_commands(recipe: Recipe) -> tuple[str, ...]:
    """Give shell commands that set the variables and start the services, or end the shell."""
    exports = tuple(x.strip() for x in recipe.services or () if _ONLY_EXPORTS.fullmatch(x))
    servers = [x for x in recipe.services or () if not _ONLY_EXPORTS.fullmatch(x)]
    if not servers:
        return exports
    arguments = shlex.join([_FOLDER, str(_SECONDS_TO_START), *servers])
    return (*exports, f"bash -s {arguments} <<'SERVICES' || exit {_FAILED}\n{_PROGRAM}SERVICES")


def commands_before_tests(recipe: Recipe) -> tuple[str, ...]:
    """Give a recipe's `rebuild` and then its services, since a service may run the project's code."""
    return (*(recipe.rebuild or ()), *service_commands(recipe))


class SandboxWithServices(SandboxWrapper):
    """A sandbox in which each command finds the services running, and has their variables.

    A service that fails to start keeps no command from running. Only `start_services` tries it again.
    """

    def __init__(self, sandbox: Sandbox, recipe: Recipe) -> None:
        super().__init__(sandbox)
        self._recipe = recipe
        self._variables: dict[str, str] | None = None
        self._has_failed = False

    def start_services(self) -> CommandResult | None:
        """Start the services unless they are running, and give the failure, if there is one."""
        script = "\n".join(service_commands(self._recipe))
        seconds = _SECONDS_TO_START * (1 + len(self._recipe.services or ()))
        result = self._sandbox.run(script, timeout=seconds)
        self._has_failed = bool(result.exit_code or result.stopped_by)
        return result if self._has_failed else None

    def run(
        self, command: str, *, timeout: float, max_output: int = 16_000, env: Mapping[str, str] | None = None
    ) -> CommandResult:
        if self._variables is None:
            self._variables = self._exported()
        if not self._has_failed:
            self.start_services()
        variables = self._variables | dict(env or {})
        return self._sandbox.run(command, timeout=timeout, max_output=max_output, env=variables)

    def _exported(self) -> dict[str, str]:
        exports = filter(_ONLY_EXPORTS.fullmatch, self._recipe.services or ())
        script = "\n".join(["exec 2>/dev/null", "env -0", "printf '\\0'", *exports, "env -0", "exit"])
        output = self._sandbox.run(script, timeout=_SECONDS_TO_START, max_output=1 << 20).output
        before, _, after = output.partition("\0\0")
        pairs = (x.partition("=") for x in set(after.split("\0")) - set(before.split("\0")))
        return {name: value for name, _, value in pairs if name}


def with_services(sandbox: Sandbox, recipe: Recipe) -> Sandbox:
    return SandboxWithServices(sandbox, recipe) if recipe.services else sandbox


def service_failure(sandbox: Sandbox) -> CommandResult | None:
    """Start the services of a sandbox from `with_services`, and give the failure, if there is one."""
    return sandbox.start_services() if isinstance(sandbox, SandboxWithServices) else None

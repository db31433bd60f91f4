"""Gives mini-swe-agent an environment that runs its commands in a task's sandbox and grades its work."""

import platform
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.loop import make_env, unwrap
from repairgym.datasets.tasks import TaskSource, load_tasks
from repairgym.envs.tools.files import checked_text
from repairgym.envs.tools.tool import Workspace
from repairgym.errors import InputError, require_extra
from repairgym.sandbox.protocol import REPO_ROOT, CommandResult
from repairgym.verdict import Verdict

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_MAX_OUTPUT = 1 << 20
"""This is large since a submitted patch must come through whole. The agent shortens what its model sees."""


class _Config(BaseModel):
    """The settings that mini-swe-agent's own environments have."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    instance_id: str
    cwd: str = REPO_ROOT
    timeout: float = 60
    env: dict[str, str] = {}
    interpreter: Sequence[str] = ()
    """A program that gets each command as its last argument. By default our own bash runs it."""


class RepairGymEnvironment:
    """One episode of `task`: a task, or any task source with `instance_id`.

    `cwd`, `timeout`, `env` and `interpreter` are as in mini-swe-agent's Docker environment. Other keywords
    are those of `rollout` that concern the env, such as `backend`, `reward` and `limits`.
    """

    def __init__(self, task: TaskSource, *, instance_id: str | None = None, **settings: Any) -> None:
        require_extra("mini-swe-agent", "The adapter for mini-swe-agent")
        tasks = load_tasks(task, ids=None if instance_id is None else [instance_id])
        if len(tasks) != 1:
            raise InputError(f"There are {len(tasks)} tasks. Choose one with `instance_id`.")
        theirs = {name: settings.pop(name) for name in _Config.model_fields if name in settings}
        try:
            self.config = _Config(instance_id=tasks.ids[0], **theirs)
        except ValidationError as error:
            [detail, *_] = error.errors()
            raise InputError(f"`{detail['loc'][0]}` is {detail['input']!r}. {detail['msg']}.") from None
        self.problem_statement = tasks[0].problem_statement
        self._result: CommandResult | None = None

        def shell(workspace: Workspace, command: str, timeout: float) -> None:
            self._result = workspace.sandbox.run(
                checked_text("The command", command),
                timeout=timeout,
                max_output=_MAX_OUTPUT,
                env=self.config.env,
            )

        # The agent counts its own steps.
        fixed = {"toolset": [shell], "max_steps": sys.maxsize, "command_timeout": self.config.timeout}
        if clash := sorted(fixed.keys() & settings.keys()):
            raise InputError(
                f"`{clash[0]}` is for mini-swe-agent to decide. Use its `step_limit` or `timeout`."
            )
        self._env = unwrap(make_env(tasks[0], EpisodeConfig.load(settings, **fixed)))
        try:
            self._env.reset()
        except BaseException:
            self.cleanup()
            raise

    @property
    def verdict(self) -> Verdict | None:
        """The verdict, or None until the episode has been graded."""
        return self._env.verdict

    def execute(
        self, action: Mapping[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        """Run a command. A failure of the sandbox is raised, and so ends the agent's run with no reward."""
        command, folder = str(action.get("command", "")), cwd or self.config.cwd or REPO_ROOT
        if self.config.interpreter:
            command = shlex.join([*self.config.interpreter, command])
        if folder != REPO_ROOT:
            command = f"cd -- {shlex.quote(folder)} || exit\n{command}"
        self._result = None
        arguments = {"command": command, "timeout": timeout or self.config.timeout}
        note, _, has_crashed, _, _ = self._env.step({"name": "shell", "arguments": arguments})
        if has_crashed:
            raise self._exit("SandboxCrashed", "")
        return self._output(note)

    def finish(self) -> Verdict:
        """Grade the workspace, unless that is done, and close it. Call it if the agent hit a limit."""
        try:
            if not self.verdict:
                self._env.finish()
        finally:
            self.cleanup()
        assert self.verdict
        return self.verdict

    def cleanup(self) -> None:
        self._env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup()

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        """Return the prompt's variables, without the host's name or environment, which could leak."""
        system = {"system": "Linux", "release": "", "version": "", "machine": platform.machine()}
        return self.config.model_dump() | system | kwargs

    def serialize(self) -> dict[str, Any]:
        kind = f"{type(self).__module__}.{type(self).__name__}"
        config = {"environment": self.config.model_dump(mode="json"), "environment_type": kind}
        return {"info": {"config": config} | ({"repairgym": _facts(self.verdict)} if self.verdict else {})}

    def _output(self, note: str) -> dict[str, Any]:
        if (result := self._result) is None:
            return {"output": "", "returncode": -1, "exception_info": note}
        if result.stopped_by:
            problem = f"The command was stopped at the limit on {result.stopped_by}."
            return {"output": result.output, "returncode": -1, "exception_info": problem}
        first_line, _, rest = result.output.lstrip().partition("\n")
        if first_line.strip() == _SUBMIT and not result.exit_code:
            raise self._exit("Submitted", rest)
        return {"output": result.output, "returncode": result.exit_code, "exception_info": ""}

    def _exit(self, status: str, submission: str) -> Exception:
        from minisweagent.exceptions import InterruptAgentFlow, Submitted

        extra = {"exit_status": status, "submission": submission, **_facts(self.finish())}
        kind = Submitted if status == "Submitted" else InterruptAgentFlow
        ending: Exception = kind({"role": "exit", "content": submission, "extra": extra})
        return ending


def _facts(verdict: Verdict) -> dict[str, Any]:
    return {name: getattr(verdict, name) for name in ("outcome", "resolved", "reward", "patch")}

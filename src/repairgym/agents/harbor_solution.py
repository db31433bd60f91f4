"""Writes the shell commands with which the `reference` policy runs a Harbor task's own solution."""

import base64
import io
import shlex
import stat
import tarfile
from pathlib import Path

from repairgym.agents.policy import Episode
from repairgym.datasets.harbor import Settings
from repairgym.envs.toolset import MAX_CALLS
from repairgym.errors import InputError
from repairgym.harness.harbor import files_of
from repairgym.task import Task

_COMMAND_CHARS = 100_000
"""Linux limits one argument to 128 KiB."""
_ARCHIVE, _LOG, _STATUS = "/tmp/solution.b64", "/tmp/solution.log", "/tmp/solution.status"
_RUNNING = "The solution is still running."
# A solution may take longer than one command may.
_WAIT = f"""for _ in $(seq 300); do [ -s {_STATUS} ] && break; sleep 0.1; done
if [ -s {_STATUS} ]; then tail -n 20 {_LOG}; cat {_STATUS}; else echo {_RUNNING}; fi"""


def next_commands(task: Task, episode: Episode) -> list[str]:
    """Give the commands of the episode's next turn. There are none once the solution has ended."""
    if episode.turn == 0:
        episode.state["commands"] = _commands(task)
    if commands := episode.state["commands"][episode.turn * MAX_CALLS :][:MAX_CALLS]:
        return list(commands)
    return [_WAIT] * MAX_CALLS if _RUNNING in episode.messages[-1]["content"][-200:] else []


def _commands(task: Task) -> list[str]:
    assert task.harbor
    if not Path(task.harbor.path, "solution/solve.sh").is_file():
        raise InputError(f"{task.instance_id}: it has no solution/solve.sh. Play it with another policy.")
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        for path, mode, _, data in files_of(task, "solution"):
            (info := tarfile.TarInfo(path[1:])).mode = stat.S_IMODE(mode)
            if stat.S_ISLNK(mode):
                info.type, info.linkname = tarfile.SYMTYPE, bytes(data).decode(errors="surrogateescape")
                tar.addfile(info)
            elif stat.S_ISREG(mode):
                info.size = len(data)
                tar.addfile(info, io.BytesIO(bytes(data)))
    text = base64.b64encode(packed.getvalue()).decode()
    # Variables from the user's machine are left out, since these commands are stored with the run.
    given = Settings.read(Path(task.harbor.path)).solution.env
    variables = [f"{name}={value}" for name, value in given.items() if not value.startswith("${")]
    solve = f"export {shlex.join(['DEBIAN_FRONTEND=noninteractive', *variables])}; /solution/solve.sh"
    return [
        *(
            f"printf %s {text[at : at + _COMMAND_CHARS]} >> {_ARCHIVE}"
            for at in range(0, len(text), _COMMAND_CHARS)
        ),
        f"base64 -d {_ARCHIVE} | tar -xzm -C / && chmod +x /solution/solve.sh",
        f'({solve} > {_LOG} 2>&1; echo "Exit status $?." > {_STATUS}) &',
        _WAIT,
    ]

"""Tasks as the rows that SWE-bench's own harness runs, from its version 5."""

import base64
import posixpath
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from repairgym.errors import InputError
from repairgym.harness.testing import logs
from repairgym.harness.testing.eval_script import official_form
from repairgym.harness.testing.session import TestSession
from repairgym.patches.changes import SYMLINK, Blob
from repairgym.patches.diff import write_diff
from repairgym.sandbox.protocol import REPO_ROOT
from repairgym.task import Task


def runs_as_it_is(task: Task) -> bool:
    """That harness knows nothing of our other columns, so a row that uses any needs an image of ours."""
    is_plain = not (task.bug_patch or task.hidden_paths or task.leak_paths or task.workdir)
    return bool(
        is_plain and task.published_image and task.eval_script and len(logs.swebench_parser_names(task)) == 1
    )


def on_our_image(session: TestSession) -> Task:
    prepared = session.prepared
    inside = tuple(path for path in prepared.task.hidden_paths if not path.startswith("/"))
    changes = {"image": prepared.image.tag, "workdir": None, "leak_paths": (), "hidden_paths": inside}
    task = official_form(replace(prepared, task=prepared.task.model_copy(update=changes)))
    if prepared.task.eval_script:
        restoring = [line for path, blob in prepared.withheld.items() for line in _writing(path, blob)]
        script = "\n".join(
            ["#!/bin/bash", *restoring, (task.eval_script or "").removeprefix("#!/bin/bash\n")]
        )
        task = task.model_copy(update={"eval_script": script, "log_parser": _parser(session, task)})
    # We mend a patch that git would refuse.
    return task.model_copy(update={"patch": write_diff(prepared.reference)}) if task.patch else task


def row(task: Task) -> dict[str, Any]:
    """Every row has the same types in SWE-bench's columns, which a table needs."""
    columns = {name: value for name, value in task.model_dump().items() if value is not None}
    return columns | {"patch": task.patch or "", "version": str(columns.get("version", ""))}


def _writing(path: str, blob: Blob) -> Iterator[str]:
    """Commands that put back a file which the image keeps from the agent."""
    whole = posixpath.join(REPO_ROOT, path)
    target = shlex.quote(whole)
    yield f"mkdir -p {shlex.quote(posixpath.dirname(whole))} && rm -rf {target}"
    if blob.mode == SYMLINK:
        yield f"ln -s -- {shlex.quote(blob.data.decode(errors='surrogateescape'))} {target}"
    else:
        yield f"base64 -d > {target} <<'END_OF_FILE'\n{base64.encodebytes(blob.data).decode()}END_OF_FILE"
        yield f"chmod {blob.mode & 0o777:o} {target}"


def _parser(session: TestSession, task: Task) -> str:
    """The row's own, or else the one that reads the reference fix's log as a pass."""
    names = logs.swebench_parser_names(task)
    if len(names) == 1:
        return names[0]
    reference = session.reference("log")
    for name in names:
        if not logs.failing_by_swebench(logs.read_log(reference, task, name), task):
            return name
    raise InputError(
        f"{task.instance_id}: no parser of SWE-bench's finds the listed tests passing with the reference "
        f"fix. Leave this task out. The run ended:\n{reference.ending}"
    )

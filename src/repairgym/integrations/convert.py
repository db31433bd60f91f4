"""Writes tasks in the formats of SWE-bench's harness, verl and Harbor."""

import base64
import itertools
import json
import os
import posixpath
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from repairgym.datasets.outputs import TaskOutput, name_from, same_rows
from repairgym.datasets.rows import read_rows
from repairgym.datasets.sources import anchored
from repairgym.datasets.tasks import (
    TaskList,
    TaskSource,
    load_tasks,
    plain_value,
    with_statements,
    write_rows,
    write_tasks,
)
from repairgym.envs.toolset import make_toolset
from repairgym.errors import InputError, RepairGymError, joined
from repairgym.harness.prepare import prepare, require_tests
from repairgym.harness.testing import logs
from repairgym.harness.testing.eval_script import official_form
from repairgym.harness.testing.session import TestSession
from repairgym.images.built import ImageResult
from repairgym.integrations.harbor import export as harbor
from repairgym.patches.changes import SYMLINK, Blob
from repairgym.patches.diff import write_diff
from repairgym.runs.driver import check_workers, run_jobs
from repairgym.sandbox.backends import check_backend, get_backend
from repairgym.sandbox.protocol import REPO_ROOT, Backend, Limits
from repairgym.task import Task

_AGENT_NAME = "repairgym"
_GROUP_ROWS = 256

FORMATS = ("swebench", "harbor", "verl", "repairgym")
_SET_FOR_SWEBENCH = (
    *("image", "workdir", "leak_paths", "hidden_paths", "eval_script", "log_parser", "eval_type"),
    *("patch", "version"),
)


def _swebench_can_run(task: Task) -> bool:
    """Tell whether SWE-bench's harness, from version 5, runs a row unchanged.

    It knows nothing of our own columns, so a row that uses any of them needs an image of ours.
    """
    is_plain = not (task.bug_patch or task.hidden_paths or task.leak_paths or task.workdir)
    return bool(
        is_plain and task.published_image and task.eval_script and len(logs.swebench_parser_names(task)) == 1
    )


def _on_our_image(session: TestSession) -> Task:
    prepared = session.prepared
    inside = tuple(path for path in prepared.task.hidden_paths if not path.startswith("/"))
    changes = {"image": prepared.image.tag, "workdir": None, "leak_paths": (), "hidden_paths": inside}
    task = official_form(replace(prepared, task=prepared.task.model_copy(update=changes)))
    if prepared.task.eval_script:
        restoring = [
            line for path, blob in prepared.withheld.items() for line in _restore_commands(path, blob)
        ]
        script = "\n".join(
            ["#!/bin/bash", *restoring, (task.eval_script or "").removeprefix("#!/bin/bash\n")]
        )
        task = task.model_copy(update={"eval_script": script, "log_parser": _parser(session, task)})
    # We mend a patch that git would refuse.
    return task.model_copy(update={"patch": write_diff(prepared.reference)}) if task.patch else task


def _swebench_row(task: Task) -> dict[str, Any]:
    """Build a row whose SWE-bench columns always have the same types, which a table needs."""
    columns = {name: value for name, value in task.model_dump().items() if value is not None}
    return columns | {"patch": task.patch or "", "version": str(columns.get("version", ""))}


def _restore_commands(path: str, blob: Blob) -> Iterator[str]:
    """Yield shell commands that put back a file which the image keeps from the agent."""
    whole = posixpath.join(REPO_ROOT, path)
    target = shlex.quote(whole)
    yield f"mkdir -p {shlex.quote(posixpath.dirname(whole))} && rm -rf {target}"
    if blob.mode == SYMLINK:
        yield f"ln -s -- {shlex.quote(blob.data.decode(errors='surrogateescape'))} {target}"
    else:
        yield f"base64 -d > {target} <<'END_OF_FILE'\n{base64.encodebytes(blob.data).decode()}END_OF_FILE"
        yield f"chmod {blob.mode & 0o777:o} {target}"


def _parser(session: TestSession, task: Task) -> str:
    """Choose the row's own log parser, or else one that reads the reference fix's log as a pass."""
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


def _write_swebench_rows(tasks: Iterable[Task], path: Path) -> int:
    return write_rows(map(_swebench_row, tasks), path)


def _read_verl_rows(path: Path) -> TaskList:
    return TaskList(task_of(row.fields) for row in read_rows(path))


def _write_verl_rows(tasks: Iterable[Task], path: Path) -> None:
    """Write the Parquet rows that verl trains on. Each holds its whole task, for a worker to play."""
    import pyarrow
    import pyarrow.parquet

    rows = itertools.starmap(_verl_row, enumerate(tasks))
    tables = map(pyarrow.Table.from_pylist, iter(lambda: list(itertools.islice(rows, _GROUP_ROWS)), []))
    if (first := next(tables, None)) is None:
        raise InputError("There are no tasks. Give at least one.")
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def task_of(row: Mapping[str, Any]) -> Task:
    try:
        columns = json.loads(row["extra_info"]["task"])
    except (KeyError, TypeError, ValueError):
        raise InputError(
            "This row has no task in `extra_info`. Write it with `repairgym tasks convert --format verl`."
        ) from None
    return load_tasks([columns])[0]


def _verl_row(index: int, task: Task) -> dict[str, Any]:
    columns = anchored(task, Path.cwd()).model_dump(exclude_unset=True)
    instance_id, statement = (
        x.encode(errors="replace").decode() for x in (task.instance_id, task.problem_statement)
    )
    return {
        "data_source": "repairgym",
        "agent_name": _AGENT_NAME,
        # verl filters rows by this prompt's length. What the model reads comes from the env.
        "prompt": [
            {"role": "system", "content": make_toolset("default").system_prompt},
            {"role": "user", "content": statement},
        ],
        "ability": "code",
        "reward_model": {"style": "rule", "ground_truth": instance_id},
        "extra_info": {
            "index": index,
            "instance_id": instance_id,
            "task": json.dumps(columns | {"repairgym_format": task.repairgym_format}, default=plain_value),
        },
    }


def _output(tasks: TaskList, format: str, path: Path, overwrite: bool) -> TaskOutput:
    read: Callable[[Path], TaskList] = _read_verl_rows if format == "verl" else load_tasks
    writers: dict[str, Callable[[Iterable[Task], Path], object]]
    writers = {"verl": _write_verl_rows, "swebench": _write_swebench_rows, "repairgym": write_tasks}

    def is_own() -> bool:
        rows = read(path)
        if format != "swebench":
            return same_rows(rows, (anchored(task, Path.cwd()) for task in tasks))
        is_converted = all(row.eval_script for row in rows) and set(rows.ids) <= set(tasks.ids)
        return is_converted and same_rows(rows, tasks.only(rows.ids), _SET_FOR_SWEBENCH)

    return TaskOutput(
        path, format, tasks, overwrite=overwrite, is_own=is_own, read=read, write=writers[format]
    )


def convert_tasks(
    tasks: TaskSource,
    *,
    format: str,
    out: str | os.PathLike[str],
    backend: str | Backend = "auto",
    workers: int | None = None,
    overwrite: bool = False,
    on_result: Callable[[ImageResult], object] | None = None,
) -> int:
    """Write tasks as `swebench` rows, `harbor` folders, `verl` rows or our own, and give their number.

    The images that the first two name are built on `backend` and loaded into Docker. A task that fails
    stops no other: the rest are written, and then `BuildError`, or `InputError` for bad rows, is raised.
    Shards of one source add up in one `out`.
    """
    if format not in FORMATS:
        raise InputError(f"There is no task format {format!r}. Give one of {', '.join(FORMATS)}.")
    check_backend(backend)
    check_workers(workers)
    selected, target = load_tasks(tasks), Path(os.path.expanduser(out))
    if format in ("harbor", "verl"):  # Agents play these.
        selected = with_statements(selected)
    if format == "harbor" and os.path.isfile(target):
        raise InputError(f"{os.fspath(out)}: this is a file. Give a folder for the tasks' folders.")
    if format == "verl" and (target.suffix != ".parquet" or os.path.isdir(target)):
        raise InputError(f"{os.fspath(out)}: verl reads Parquet. Give a file named NAME.parquet.")
    # SWE-bench's harness tells the format by the file's suffix.
    if format in ("swebench", "repairgym") and (target.suffix != ".jsonl" or os.path.isdir(target)):
        raise InputError(f"{os.fspath(out)}: rows are written as JSON Lines. Give a file named NAME.jsonl.")
    if format == "harbor":
        job = ("harbor", name_from(target / "task", selected))
        folders = {x: harbor.output_of(x, target, job, [selected], overwrite) for x in selected.ids}
    else:
        output = _output(selected, format, target, overwrite)
        if format != "swebench":
            output.write(selected)
            return len(selected)

    def convert(task: Task) -> Task:
        if format == "swebench" and _swebench_can_run(task):
            return task
        require_tests(task)
        # Asked first, so that a machine without Docker says so before any build.
        load = getattr(get_backend("docker"), "load")  # noqa: B009 - not every backend has it.
        session = TestSession(prepare(task, backend), backend, Limits(), cache=True)
        if format == "harbor":
            load(harbor.write_task(session, backend, folders[task.instance_id]))
        else:
            task = _on_our_image(session)
            load(session.prepared.image)
        return task

    errors: dict[str, RepairGymError] = {}

    def succeeding() -> Iterator[Task]:
        for task, result in run_jobs(convert, selected, workers):
            if isinstance(result, RepairGymError):
                errors[task.instance_id] = result
            else:
                yield result
            if on_result:
                on_result(
                    ImageResult.of(task.instance_id, result.image if isinstance(result, Task) else result)
                )

    converted = TaskList(succeeding()).only(name for name in selected.ids if name not in errors)
    if format == "swebench" and converted:
        output.write(converted, errors)
    if errors:
        rest = f" The others are in {os.fspath(out)}." if converted else ""
        summary = f"{len(errors)} of {len(selected)} tasks could not be converted.{rest}"
        raise joined(summary, errors.values())
    return len(converted)

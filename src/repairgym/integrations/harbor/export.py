"""Writes tasks as Harbor's folders.

The agent's work leaves its container as a patch. The verifier applies that in a container of its own, with no
network, and reads the test runner's results.
"""

import io
import json
import posixpath
import re
import shlex
import tarfile
from contextlib import closing
from importlib import resources
from pathlib import Path

from repairgym.datasets.outputs import Output
from repairgym.errors import BuildError, InputError
from repairgym.files import content_key
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.protection import files_to_grade
from repairgym.harness.testing.eval_script import script_inputs, script_parts
from repairgym.harness.testing.results import failing_tests, listed_tests
from repairgym.harness.testing.running import Files
from repairgym.harness.testing.session import TestSession, runners_for
from repairgym.integrations.harbor.image import with_agent_tools
from repairgym.languages.python import conventions
from repairgym.languages.runner import Canary, Request
from repairgym.patches.changes import SYMLINK, Blob
from repairgym.patches.diff import write_diff
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import REPO_ROOT, Backend, Limits
from repairgym.store.layers import Image
from repairgym.versions import FORMAT_VERSION, versioned

_MARK = "repairgym_format = "
_OWN_FILE = re.compile(
    r"instruction\.md|task\.toml|environment/Dockerfile|solution/(solve\.sh|fix\.patch)"
    r"|tests/(test\.sh|files\.tar|expected\.json|judge\.py|runner/.+)"
)
_SOLVE = f"""#!/bin/bash
set -e
here=$(dirname "$(realpath "$0")")
cd {REPO_ROOT}
git apply --whitespace=nowarn "$here/fix.patch"
"""
_AGENT_SECONDS = 3600
_PATCH = "/logs/artifacts/workspace.patch"
# With an index of its own and the first commit's id, it does not matter what the agent staged or committed.
_COLLECT = """mkdir -p /logs/artifacts && cd {root} || exit
export GIT_INDEX_FILE=$(mktemp -u)
cp -p .git/index "$GIT_INDEX_FILE"
git read-tree --reset {commit}
git add --all --ignore-errors
git update-index --add --remove -- {new_files}
git diff-index --cached --patch --binary --no-renames {commit} > {patch}"""
# A tool that has no separate verifier runs this in the agent's container, perhaps with no patch.
_TEST = """#!/bin/bash
here=$(dirname "$(realpath "$0")")
mkdir -p /logs/verifier
echo 0 > /logs/verifier/reward.txt
export RUNNER=$(mktemp -d)
cp -r "$here/runner/." "$RUNNER"
cd {root}

if [ -s {patch} ]; then
  tree=$(
    export GIT_INDEX_FILE=$(mktemp -u)
    git read-tree {commit} &&
      git apply --cached --whitespace=nowarn {patch} &&
      git reset -q {commit} -- {hooks} &&
      git write-tree
  ) && git read-tree --reset -u "$tree" && git reset -q || exit 0
fi
restore() {{
  rm -rf -- {paths}
  tar -xmf "$here/files.tar" -C /
}}
restore
{run}
python=$(command -v python || command -v python3)
"$python" -I "$here/judge.py" "$here/expected.json" "$RUNNER/results.jsonl" && reward=1 || reward=0
rm -rf /logs/verifier/reward.json
echo $reward > /logs/verifier/reward.txt
"""
_HOOKS = (
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "*.pth", "*.pyc"),
    *(f"{name}customize{rest}" for name in ("site", "user") for rest in ("", ".*", "/**")),
    *(f"*.{kind}-info{rest}" for kind in ("dist", "egg") for rest in ("", "/**")),
)
"""What `conventions.is_hook` accepts, as git's patterns."""
_RUN_TESTS = """bash "$RUNNER/set-up.sh" || exit 0
restore
(. "$RUNNER/env" 2>/dev/null; {})"""


def output_of(instance_id: str, parent: Path, job: object, inputs: list[object], overwrite: bool) -> Output:
    """Claim a task's folder."""
    folder = parent / _folder_name(instance_id)

    def is_own() -> bool:
        files = (str(x.relative_to(folder)) for x in folder.rglob("*") if not x.is_dir())
        return _MARK.encode() in (folder / "task.toml").read_bytes() and all(map(_OWN_FILE.fullmatch, files))

    return Output(folder, job, inputs=inputs, overwrite=overwrite, is_own=is_own, is_folder=True)


def write_task(session: TestSession, backend: str | Backend, output: Output) -> Image:
    """Write one task's folder, and give the image that it names.

    The reference fix is run first, to learn the tests' names and statuses.
    """
    prepared, task = session.prepared, session.prepared.task
    commit = _first_commit(prepared, backend)
    verifier = _verifier(session, commit)
    image = with_agent_tools(task, backend)
    files = {
        "instruction.md": f"{task.problem_statement.strip()}\n\nFix this in the repository at {REPO_ROOT}.\n",
        "task.toml": _settings(session, commit),
        "environment/Dockerfile": f"FROM {image.tag}\nWORKDIR {REPO_ROOT}\n",
        "solution/solve.sh": _SOLVE,
        "solution/fix.patch": write_diff(prepared.reference),
    }
    encoded = {path: text.encode(errors="replace") for path, text in files.items()} | verifier
    with output.replacing() as [partial]:
        for path, data in encoded.items():
            (partial / path).parent.mkdir(parents=True, exist_ok=True)
            (partial / path).write_bytes(data)
            if path.endswith(".sh"):
                (partial / path).chmod(0o755)
    return image


def _first_commit(prepared: PreparedTask, backend: str | Backend) -> str:
    with closing(get_backend(backend).start(prepared.image, Limits())) as sandbox:
        result = sandbox.run("git rev-parse HEAD", timeout=60)
    if result.exit_code:
        raise BuildError(
            f"{prepared.task.instance_id}: a Harbor folder needs git in the image ({result.output.strip()}). "
            "Leave it out, or convert it with --rebuild."
        )
    return result.output.strip()


def _folder_name(instance_id: str) -> str:
    name = re.sub(r"[^A-Za-z0-9._-]|\.{2,}", "-", instance_id).lstrip("._-")[:100]
    return name if name == instance_id else f"{name or 'task'}-{content_key(instance_id)[:8]}"


def _settings(session: TestSession, commit: str) -> str:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

    task, limits = session.prepared.task, session.limits
    # The repository's .gitignore may cover a file that the fix adds.
    new_files = shlex.join(x.path for x in session.prepared.reference if not x.old)
    collect = _COLLECT.format(root=REPO_ROOT, commit=commit, new_files=new_files, patch=_PATCH)
    container = f'memory_mb = {limits.memory_mb}\nworkdir = "{REPO_ROOT}"'
    return f"""schema_version = "1.4"

[task]
name = "repairgym/{_folder_name(task.instance_id)}"

[metadata]
{_MARK}{FORMAT_VERSION}
instance_id = {quoted(task.instance_id)}
repo = {quoted(task.without_login().repo)}

# An agent is installed with the network open. While it works, Harbor opens only its model's host.
[environment]
network_mode = "public"
{container}

[agent]
network_mode = "no-network"
timeout_sec = {_AGENT_SECONDS}

[verifier]
environment_mode = "separate"
network_mode = "no-network"
timeout_sec = {limits.grading_timeout}

[verifier.environment]
network_mode = "no-network"
{container}

[[verifier.collect]]
command = {quoted(collect)}
timeout_sec = 300
"""


def _verifier(session: TestSession, commit: str) -> dict[str, bytes]:
    prepared, task = session.prepared, session.prepared.task
    if not prepared.runner.has_pytest_ids:
        raise InputError(
            f"{task.instance_id}: a Harbor folder needs tests that pytest or unittest runs. "
            "Leave it out, or convert it to swebench."
        )
    if runners_for(task) == ("log",) or (runner := session.runner()) == "log":
        raise InputError(
            f"{task.instance_id}: its results can only be read from a log, and a Harbor folder needs "
            "pytest or unittest. Leave it out, or convert it to swebench."
        )
    if shared := {x.path for x in prepared.reference} & {x.path for x in prepared.hidden_tests}:
        raise InputError(
            f"{task.instance_id}: {min(shared)} holds both its fix and hidden tests, so Harbor's verifier "
            "would undo the fix. Leave it out, or convert it to swebench."
        )
    reference = session.reference(runner)
    if not reference.canary or failing_tests(task, reference, reference):
        raise InputError(
            f"{task.instance_id}: its reference fix does not resolve it. Run `repairgym validate` to see why."
        )
    token, suite = content_key(task.instance_id, prepared.image.id)[:12], session.suite()
    files, given = _restored(prepared, suite.files), files_to_grade(prepared, ())
    if runner == "structured":
        own = session.own_runner()
        must_fail = own.canary(suite.files, token) or Canary()
        [canary] = must_fail.ids
        files |= {**given.with_tests, **{path: Blob(data) for path, data in must_fail.files.items()}}
        limits = session.limits
        # The verifier starts the runner once, so it leaves out unlisted tests if one of them ends the run.
        request = Request(
            "$RUNNER",
            suite.args,
            None,
            suite.files,
            suite.only,
            (),
            must_fail,
            limits.test_timeout,
            unlisted_seconds=0 if reference.restarted else limits.grading_timeout // 3,
        )
        invocation = own.with_files(given.with_tests).invocation(request)
        command, inputs = _RUN_TESTS.format(invocation.command), dict(invocation.inputs)
        inputs["set-up.sh"] = f'{suite.set_up}\nexport -p > "$RUNNER/env"\n'.encode(errors="replace")
    else:
        canary, command = f"test_{token} (tests.Tests)", 'bash "$RUNNER/eval.sh"'
        files |= given.for_script
        inputs = script_inputs(script_parts(prepared), "$RUNNER", canary, session.limits.test_timeout)
    results = {x: reference.tests[x] for name in listed_tests(task) for x in reference.matches(name)}
    expected = {
        name: ["passed", "xpassed"] if result.passed else [result.status]
        for name, result in (results | {canary: reference.canary}).items()
    }
    # A hook that the fix edits is either restored with the tests, or is itself what must be mended.
    hooks = [f":(glob)**/{pattern}" for pattern in _HOOKS]
    hooks += [f":(exclude,literal){x.path}" for x in prepared.reference if conventions.is_hook(x.path)]
    script = _TEST.format(
        root=REPO_ROOT,
        patch=_PATCH,
        commit=commit,
        hooks=shlex.join(hooks),
        paths=shlex.join(sorted(files)),
        run=command,
    )
    return {
        "tests/test.sh": script.encode(errors="surrogateescape"),
        "tests/files.tar": _archive(files),
        "tests/expected.json": json.dumps(versioned({"tests": expected}), indent=1).encode(),
        "tests/judge.py": (resources.files(__package__) / "judge.py").read_bytes(),
        **{f"tests/runner/{name}": data for name, data in inputs.items()},
    }


def _restored(prepared: PreparedTask, test_files: tuple[str, ...]) -> dict[str, Blob | None]:
    """List the tests and hooks to restore, whatever the agent did to them."""
    fixed = {change.path for change in prepared.reference}
    paths = [x for x in prepared.baseline if (conventions.is_hook(x) or x in test_files) and x not in fixed]
    return {path: prepared.baseline[path] for path in paths}


def _archive(files: Files) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for path, blob in sorted(files.items()):
            info = tarfile.TarInfo(posixpath.join(REPO_ROOT, path)[1:])
            if blob and blob.mode == SYMLINK:
                info.type, info.linkname = tarfile.SYMTYPE, blob.data.decode(errors="surrogateescape")
                tar.addfile(info)
            elif blob:
                info.mode, info.size = blob.mode & 0o777, len(blob.data)
                tar.addfile(info, io.BytesIO(blob.data))
    return buffer.getvalue()

"""Turns a row of any published set into a `Task`.

Each set has one function that recognises its rows, and one that translates them into `Task`'s columns. Rows
of SWE-bench 5.x need neither. Outside this module, only the rules for reading a set's test logs ask where a
row came from.
"""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from repairgym.datasets.rows import Row, oversized, shorten
from repairgym.datasets.sources import IMPLIED_IMAGE, without_implied_image
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.patches.changes import EXECUTABLE, REGULAR, REPO_ROOT, SYMLINK, Blob, FileChange
from repairgym.patches.diff import reverse_patch, write_diff
from repairgym.task import Recipe, Task

START, END = ">>>>> Start Test Output", ">>>>> End Test Output"
CONDA = "if [ -f /opt/miniconda3/bin/activate ]; then source /opt/miniconda3/bin/activate testbed; fi"
"""Enters the environment of an image that is laid out like SWE-bench's."""


def eval_script(commands: Sequence[str], *, folder: str, setup: Sequence[str] = ()) -> str:
    """Write an `eval_script` in SWE-bench's form, for a set that has only test commands.

    The commands stop at the first that fails, and the end marker is printed even so.
    """
    lines = [
        "#!/bin/bash",
        "set -xo pipefail",
        f"cd {shlex.quote(folder)}",
        *setup,
        f": '{START}'",
        "(",
        "set -e +uo pipefail",
        *commands,
        ")",
        f": '{END}'",
    ]
    return "\n".join(lines) + "\n"


def applying(patch: str) -> str:
    """Write a shell command that applies the patch, with no expansion of its text."""
    end = f"EOF_{content_key(patch)[:16]}"
    text = patch.removesuffix("\n")
    return f"git apply -v --whitespace=nowarn - <<'{end}'\n{text}\n{end}"


# Classic SWE-bench and SWE-Gym: rows that name no image, although one is published under each id.

_SWE_BENCH_IMAGES, SWE_GYM_IMAGES = "swebench", "xingyaoww"
"""The Docker Hub accounts under which the two sets' authors publish."""
_COMMIT = re.compile(r"[0-9a-f]{40}")
_OWN_ENVIRONMENT = ("image", "source", "recipe", "eval_script", "bug_patch", "context_files", "release_fix")


def _is_swe_bench(row: Row) -> bool:
    """Recognise a row as the sets publish it. A row that says how to build or run it is left alone."""
    name, repo, commit = (str(row.get(column)) for column in ("instance_id", "repo", "base_commit"))
    return bool(
        re.fullmatch(rf"{re.escape(repo.replace('/', '__'))}-\d+", name, re.IGNORECASE)
        and _COMMIT.fullmatch(commit)
        and all(row.get(column) is not None for column in ("version", "created_at"))
        and not _has_own_environment(row)
    )


def _has_own_environment(row: Row) -> bool:
    values = (row.get(column) for column in _OWN_ENVIRONMENT)
    return any(value is not None and not (isinstance(value, str) and not value) for value in values)


def _swe_bench_columns(row: Row) -> dict[str, Any]:
    # Only SWE-bench has this column. Each set has its own stand-in for the id's two underscores.
    is_swe_bench = row.get("environment_setup_commit") is not None
    account, separator = (_SWE_BENCH_IMAGES, "_1776_") if is_swe_bench else (SWE_GYM_IMAGES, "_s_")
    name = row.text("instance_id").replace("__", separator).lower()
    return {"image": f"{account}/sweb.eval.x86_64.{name}:latest", IMPLIED_IMAGE: True}


# SWE-bench Pro: a statement in three columns, and test scripts that are published apart from the rows.

IMAGES = "jefzda/sweap-images"
PARSER = "swe_bench_pro"
"""The `log_parser` that reads the JSON which the set's own parsers write."""
_SECTIONS = {"problem_statement": "", "requirements": "Requirements:\n", "interface": "New interfaces:\n"}
_SCRIPTS = {"run_script": "run_script.sh", "parsing_script": "parser.py"}
_WORKDIR, _WORKSPACE = "/app", "/tmp/workspace"


def _is_swe_bench_pro(row: Row) -> bool:
    return any(row.get(column) is not None for column in ("selected_test_files_to_run", "dockerhub_tag"))


def _swe_bench_pro_columns(row: Row) -> dict[str, Any]:
    row.text("problem_statement")  # Unlike the other two sections, it is required.
    sections = ((heading, _unquoted(row.text(name, default=""))) for name, heading in _SECTIONS.items())
    found: dict[str, Any] = {"problem_statement": "\n\n".join(x + text for x, text in sections if text)}
    if row.get("eval_script") is None and all(_has_script(row, column) for column in _SCRIPTS):
        found |= {"eval_script": _pro_eval_script(row), "log_parser": PARSER}
    tag = row.text("dockerhub_tag", default="").strip()
    if tag and not _has_own_environment(row):
        found |= {"image": f"{IMAGES}:{tag}", "workdir": _WORKDIR}
        if "eval_script" not in found:  # The scripts count on what the image has installed.
            found[IMPLIED_IMAGE] = True
    elif row.get("image"):
        found["workdir"] = row.get("workdir") or _WORKDIR
    return found


def with_scripts(row: Row, folder: Path) -> Row:
    """Adds the scripts that `folder` holds for the row, laid out as in the set's repository."""
    row = row.with_columns(_COLUMNS)
    name = row.get("instance_id")
    if not (_is_swe_bench_pro(row) and isinstance(name, str) and name == Path(name).name):
        return row
    scripts, place = {}, folder / "run_scripts" / name
    try:
        if place.is_dir():
            wanted = {column: file for column, file in _SCRIPTS.items() if not _has_script(row, column)}
            scripts = {column: (place / file).read_text("utf-8-sig") for column, file in wanted.items()}
    except (OSError, UnicodeDecodeError) as error:
        raise row.error(f"its scripts in {place} cannot be read ({error}). Copy them again.") from None
    return Row(row.place, row.fields | scripts)


def _has_script(row: Row, column: str) -> bool:
    """Tells a script from the one-line address of one, which some copies of the set have instead."""
    return "\n" in row.text(column, default="").strip()


def _unquoted(text: str) -> str:
    """Decodes a text that is stored as a JSON string, with its quotes and escapes."""
    with suppress(ValueError):
        text = json.loads(text) if text.startswith('"') else text
    return text.strip()


def _pro_eval_script(row: Row) -> str:
    """Write the task's `eval_script`, which takes the tests from `test_patch`.

    The set's own harness takes them from the fix's commit, which no sandbox has.
    """
    setup = [f"mkdir -p {_WORKSPACE}"]
    if (test_patch := row.text("test_patch", default="")).strip():
        setup.append(applying(test_patch))
    for column, file in _SCRIPTS.items():
        text = row.text(column).removesuffix("\n")
        end = f"EOF_{content_key(text)[:16]}"
        setup.append(f"cat > {_WORKSPACE}/{file} <<'{end}'\n{text}\n{end}")
    selected = ",".join(row.texts("selected_test_files_to_run"))
    out, err, results = (f"{_WORKSPACE}/{name}" for name in ("stdout.log", "stderr.log", "output.json"))
    commands = [
        f"bash {_WORKSPACE}/run_script.sh {selected and shlex.quote(selected)} > {out} 2> {err} || true",
        # The parsers expect the repository where the published image has it.
        rf"sed -i -E 's,(^|[^[:alnum:]_.-]|[0-9]m){REPO_ROOT}/,\1{_WORKDIR}/,g' {out} {err}",
        f"tail -c 20000 {out} {err}",
        f"rm -f {results}",
        f'"$(type -p python || echo python3)" {_WORKSPACE}/parser.py {out} {err} {results}',
        f"cat {results}",
    ]
    return eval_script(commands, folder=REPO_ROOT, setup=setup)


# Multi-SWE-bench: pull requests in several languages, whose images hold the fix and the test scripts.

FIX_PATCH, FIX_SCRIPT = "/home/fix.patch", "/home/fix-run.sh"


def is_multi_swe_bench(row: Row) -> bool:
    return row.get("fix_patch") is not None and row.get("base") is not None


def instance_id(row: Row) -> str:
    """Return the id of a Multi-SWE-bench task or prediction. By default it names the pull request."""
    given = row.text("instance_id", default="")
    return given or f"{row.text('org')}__{row.text('repo')}-{row.whole_number('number')}"


def _multi_swe_bench_columns(row: Row) -> dict[str, Any]:
    org, repo = row.text("org"), row.text("repo")
    must_not_fail(row)  # A broken column is refused now, and not when a patch is graded.
    # The pull request's own title and body describe the fix.
    issues = [
        f"{issue.text('title', default='')}\n{issue.text('body', default='')}".strip()
        for issue in row.nested_list("resolved_issues")
    ]
    return {
        "instance_id": instance_id(row),
        "repo": f"{org}/{repo}",
        "base_commit": row.nested("base").text("sha"),
        "problem_statement": "\n\n".join(issues),
        "patch": row.text("fix_patch"),
        # A test that was skipped, or did not compile, counts as fixed once it passes.
        "FAIL_TO_PASS": [name for kind in "fsn" for name in _names(row, f"{kind}2p_tests")],
        "PASS_TO_PASS": _names(row, "p2p_tests"),
        "image": row.get("image") or _multi_swe_bench_image(row),
        "hidden_paths": [f"/home/{name}" for name in ("test.patch", "run.sh", "test-run.sh")] + [FIX_SCRIPT],
        "leak_paths": [FIX_PATCH],
        **_multi_swe_bench_layout(row),
    }


def _multi_swe_bench_image(row: Row) -> str:
    """Name the image. One that serves a range of pull requests, or a release, has another prefix."""
    prefix = "envagent" if row.get("number_interval") or row.get("tag") else "mswebench"
    return f"{prefix}/{row.text('org')}_m_{row.text('repo')}:pr-{row.whole_number('number')}".lower()


def _multi_swe_bench_layout(row: Row) -> dict[str, Any]:
    """Choose the `eval_script` and the `workdir`.

    Rows on SWE-bench's images hold their test command in `base.ref`. A space tells it from a git ref.
    """
    command = row.nested("base").text("ref", default="").strip()
    if " " in command:
        setup = [CONDA, applying(row.text("test_patch"))]
        return {"eval_script": eval_script([command], folder=REPO_ROOT, setup=setup)}
    workdir = f"/home/{row.text('repo')}"
    # That script applies the test patch itself.
    return {"workdir": workdir, "eval_script": eval_script(["bash /home/test-run.sh"], folder=workdir)}


def must_not_fail(row: Row) -> list[str]:
    """List the tests that passed before the fix.

    The run with the hidden tests decides. For a test that has no result there, the run without them does.
    """

    def having(stage: str, status: str) -> set[str]:
        results = None if row.get(stage) is None else row.nested(stage)
        return set() if results is None or results.get(status) is None else set(results.texts(status))

    earlier = having("run_result", "passed_tests") - having("test_patch_result", "failed_tests")
    return sorted(earlier | having("test_patch_result", "passed_tests"))


def _names(row: Row, field: str) -> list[str]:
    """List a column's test names. In a table, the names of other rows are there too, with null values."""
    tests: Mapping[str, object] = {} if row.get(field) is None else row.nested(field).fields
    return [name for name, statuses in tests.items() if statuses is not None]


# R2E-Gym: a commit as JSON, and the exact results that its tests must give.

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_TEST_FILE = re.compile(r"(^|/)([Tt]ests?/|test_[^/]*$)|_test\.py$")
_METADATA = (
    "syn_issue",
    "expected_test_output",
    "execution_result",
    "parsed_commit",
    "modified_files",
    "modified_entities",
)


def _is_r2e_gym(row: Row) -> bool:
    return all(row.get(column) is not None for column in ("repo_name", "docker_image", "commit_hash"))


def _r2e_gym_columns(row: Row) -> dict[str, Any]:
    name, commit = row.text("repo_name"), row.text("commit_hash")
    statement = row.text("problem_statement")
    run = row.nested("execution_result_content", default={})
    expected = _expected(row.nested("expected_output_json"))
    failing, passing = _test_lists(expected, run.text("old_commit_res_stdout", default=""))
    return {
        "instance_id": row.get("instance_id") or f"{name}-{commit}",
        "repo": row.get("repo") or name,
        "base_commit": f"{commit}^",
        "problem_statement": statement.split("[ISSUE]", 1)[-1].rsplit("[/ISSUE]", 1)[0].strip(),
        "patch": write_diff(_r2e_gym_fix(row.nested("parsed_commit_content"))),
        "test_patch": write_diff(_hidden_tests(run)),
        "FAIL_TO_PASS": failing,
        "PASS_TO_PASS": passing,
        "expected_results": list(expected.items()),
        "image": row.text("docker_image"),
        "hidden_paths": ["/r2e_tests", "run_tests.sh"],
        "leak_paths": [f"{REPO_ROOT}/{file}.json" for file in _METADATA],
    }


def _comparable(name: str) -> str:
    """Normalise a test name as R2E-Gym does: drop colours, and what could be a failure's message."""
    return _COLOUR.sub("", name).partition(" - ")[0]


def _expected(results: Row) -> dict[str, str]:
    return {_comparable(name): results.text(name) for name in results.fields if results.get(name) is not None}


def _test_lists(expected: dict[str, str], log_before: str) -> tuple[list[str], list[str]]:
    """Derive FAIL_TO_PASS and PASS_TO_PASS. They only inform, since `expected_results` gives the verdict."""
    lines = _COLOUR.sub("", log_before).split("\n")
    passed_before = {_comparable(".".join(x.split("::")[1:])) for x in lines if x.startswith("PASSED ")}
    passing = [name for name, status in expected.items() if status == "PASSED"]
    if fixed := [name for name in passing if name not in passed_before]:
        return fixed, [name for name in passing if name in passed_before]
    return passing or list(expected), []


def _r2e_gym_fix(commit: Row) -> Iterator[FileChange]:
    for diff in commit.nested_list("file_diffs"):
        header = diff.nested("header")
        path, note = header.nested("file").text("path"), header.text("misc_line", default="")
        # The row does not hold a binary file's content.
        if diff.get("is_binary_file") or _TEST_FILE.search(path):
            continue
        stated = diff.nested("index_line", default={}).text("mode", default="") or note[-6:]
        mode = {"100755": EXECUTABLE, "120000": SYMLINK}.get(stated, REGULAR)
        old, new = (_blob(diff.text(f"{side}_file_content", default=""), mode) for side in ("old", "new"))
        if stated != "160000":  # The row holds no content of a submodule either.
            yield FileChange(
                path,
                None if note.startswith("new file") else old,
                None if note.startswith("deleted") else new,
            )


def _hidden_tests(run: Row) -> Iterator[FileChange]:
    names, codes = run.texts("test_file_names"), run.texts("test_file_codes")
    if len(names) != len(codes):
        raise run.error(
            "`test_file_names` and `test_file_codes` differ in length. Correct or remove this row."
        )
    for name, code in dict(zip(names, codes, strict=True)).items():
        yield FileChange(f"r2e_tests/{name}", None, _blob(code))


def _blob(text: str, mode: int = REGULAR) -> Blob:
    return Blob(text.encode(errors="surrogatepass"), mode)


# SWE-rebench: SWE-bench's columns, with the test command and log parser in `install_config`.

_PYTHON_FILE = re.compile(r"^\+\+\+ b/(.+\.py)\t?$", re.MULTILINE)
_DURATION = re.compile(r"[\[(]\s*+[\d.]++\s*+m?s\s*+[\])]\s*+$|\sin [\d.]++ m?sec\b", re.IGNORECASE)


def _is_swe_rebench(row: Row) -> bool:
    return row.get("install_config") is not None and row.get("eval_script") is None


def is_v2(row: Row) -> bool:
    """Tells V2 from V1, which installs only Python. It works on a loaded task's own columns too."""
    with suppress(InputError):  # A row with a script of its own may mean anything by this column.
        return row.get("install_config") is not None and row.nested("install_config").get("python") is None
    return False


def without_duration(name: str) -> str:
    """Remove the duration from a test name, as V2 does both in its lists and in a log."""
    return _DURATION.sub("", name).strip()


def _swe_rebench_columns(row: Row) -> dict[str, Any]:
    config, test_patch = row.nested("install_config"), row.text("test_patch", default="")
    command = config.get("test_cmd")
    commands = [command] if isinstance(command, str) else config.texts("test_cmd")
    if not any(map(str.strip, commands)):
        raise config.error("`test_cmd` is missing. Give the command that runs the tests.")
    image = row.text("docker_image", default="") or row.text("image_name", default="")
    setup = [applying(test_patch)] if test_patch.strip() else []
    found = {"image": row.get("image") or image or None, "log_parser": config.get("log_parser")}
    if not is_v2(row):
        # V1 is laid out like SWE-bench, and its command takes the test files.
        commands[-1] = f"{commands[-1].rstrip()} {shlex.join(_PYTHON_FILE.findall(test_patch))}"
        return found | {"eval_script": eval_script(commands, folder=REPO_ROOT, setup=[CONDA, *setup])}
    for column in ("FAIL_TO_PASS", "PASS_TO_PASS"):
        found[column] = [without_duration(name) for name in row.texts(column)]
    workdir = f"/{row.text('repo').rpartition('/')[2]}" if found["image"] else None
    return found | {"workdir": workdir, "eval_script": eval_script(commands, folder=REPO_ROOT, setup=setup)}


# SWE-smith: one image for each repository, and a `patch` that puts the bug in.

_SWE_SMITH_ID = re.compile(r"(?P<owner>[^_/]+)__(?P<name>[^/]+?)\.(?P<commit>[0-9a-f]{8})\.")
_UNITTEST = re.compile(r"(?P<method>test\w*) \((?P<module>[\w.]+?)\.\w+(\.(?P=method))?\)")


def _is_swe_smith(row: Row) -> bool:
    """Recognise a row by its id too. Other sets have `image_name`, and their fixes must not be reversed."""
    is_named_so = isinstance(name := row.get("instance_id"), str) and _SWE_SMITH_ID.match(name)
    return bool(is_named_so) and row.get("image_name") is not None and not row.get("test_patch")


def _swe_smith_columns(row: Row) -> dict[str, Any]:
    origin = _SWE_SMITH_ID.match(row.text("instance_id"))
    assert origin
    bug_patch, image = row.text("patch"), row.text("image_name")
    test_files = (path for name in row.texts("FAIL_TO_PASS") for path in _files_of(name))
    return {
        # The row names a mirror, and at most a commit that has the bug already.
        "mirror_repo": row.get("repo"),
        "mirror_commit": row.get("base_commit"),
        "repo": f"{origin['owner']}/{origin['name']}",
        "base_commit": origin["commit"],
        "bug_patch": bug_patch,
        "patch": reverse_patch(bug_patch),
        # A doctest lies in the source that has to be fixed.
        "hidden_paths": [path for path in dict.fromkeys(test_files) if f" b/{path}\n" not in bug_patch],
        # The first rows give the name that the image had before it was pushed.
        "image": image if "/" in image else f"jyangballin/{image.replace('__', '_1776_')}".lower(),
    }


def _files_of(test: str) -> list[str]:
    """Gives the paths where a test's file may lie. Hiding one that does not exist does nothing."""
    if "::" in test:
        return [test.partition("::")[0]]
    # A doctest has a name of the same form, but its module is source.
    if (found := _UNITTEST.fullmatch(test)) and "test" in found["module"].lower():
        path = found["module"].replace(".", "/")
        return [f"{root}{path}.py" for root in ("", "src/", "tests/", "test/")]
    return []


# Any set.

_SETS = [
    (_is_r2e_gym, _r2e_gym_columns),
    (is_multi_swe_bench, _multi_swe_bench_columns),
    (_is_swe_rebench, _swe_rebench_columns),
    (_is_swe_smith, _swe_smith_columns),
    (_is_swe_bench_pro, _swe_bench_pro_columns),
    (_is_swe_bench, _swe_bench_columns),
]
_PATH_AND_COMMAND_COLUMNS = (
    "repo",
    "base_commit",
    "source",
    "image",
    "workdir",
    "hidden_paths",
    "leak_paths",
    "recipe",
)
"""The columns that become paths and commands."""


_COLUMNS = (
    *(field.alias or name for name, field in Task.model_fields.items()),
    *("version", "created_at", "environment_setup_commit", "install_config", "image_name", "docker_image"),
    *("requirements", "interface", "selected_test_files_to_run", "dockerhub_tag", *_SCRIPTS),
    *("org", "number", "base", "resolved_issues", "fix_patch", *(f"{kind}2p_tests" for kind in "fsnp")),
    *("repo_name", "commit_hash", "expected_output_json", "parsed_commit_content"),
    *("execution_result_content", "run_result", "test_patch_result", "number_interval", "tag"),
)
"""The columns that a task is read from, in any set."""


def parse_task(row: Row) -> Task:
    row = row.with_columns(_COLUMNS)
    is_prediction = not row.fields.keys().isdisjoint(("model_patch", "test_result", "git_patch", "prefix"))
    is_prediction |= "fix_patch" in row.fields and "base" not in row.fields
    if is_prediction and "problem_statement" not in row.fields:
        raise row.error("this is a prediction, not a task. Give the tasks that it was made for.")
    for column in ("patch", "test_patch", "bug_patch", "fix_patch"):
        if isinstance(patch := row.get(column), str) and (problem := oversized(patch)):
            raise row.error(f"`{column}` {problem}. Leave generated files out of it, or remove this row.")
    try:
        row = _in_our_columns(row)
        task = Task.model_validate(row.fields)
        for column in _PATH_AND_COMMAND_COLUMNS:
            _check_encodable(getattr(task, column))
    except ValidationError as error:
        raise row.invalid(error) from None
    except UnicodeEncodeError as error:
        text = error.object[max(error.start - 30, 0) : error.end]
        raise row.error(f"{shorten(text)} ends in half a surrogate pair. Remove that character.") from None
    # Whoever adds one of these to a row that we wrote wants a build from source.
    return without_implied_image(task) if task.source or task.recipe else task


def _in_our_columns(row: Row) -> Row:
    # A row that we wrote keeps its set's columns, and must not be converted again.
    if row.get("repairgym_format") is None:
        for matches, columns in _SETS:
            if matches(row):
                return Row(row.place, row.fields | columns(row))
    return row


def _check_encodable(value: object) -> None:
    """Raises UnicodeEncodeError for text that no path or command can hold."""
    if isinstance(value, str):
        value.encode(errors="surrogateescape")
    elif isinstance(value, tuple | Recipe):
        for item in value:
            _check_encodable(item)

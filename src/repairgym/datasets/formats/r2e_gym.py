"""R2E-Gym: a commit as JSON, and the exact results that its tests must give."""

import re
from collections.abc import Iterator
from typing import Any

from repairgym.datasets.row import Row
from repairgym.patches.changes import EXECUTABLE, REGULAR, SYMLINK, Blob, FileChange
from repairgym.patches.diff import write_diff
from repairgym.patches.paths import REPO_ROOT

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


def matches(row: Row) -> bool:
    return all(row.get(column) is not None for column in ("repo_name", "docker_image", "commit_hash"))


def columns(row: Row) -> dict[str, Any]:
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
        "patch": write_diff(_fix(row.nested("parsed_commit_content"))),
        "test_patch": write_diff(_hidden_tests(run)),
        "FAIL_TO_PASS": failing,
        "PASS_TO_PASS": passing,
        "expected_results": list(expected.items()),
        "image": row.text("docker_image"),
        "hidden_paths": ["/r2e_tests", "run_tests.sh"],
        "leak_paths": [f"{REPO_ROOT}/{file}.json" for file in _METADATA],
    }


def _comparable(name: str) -> str:
    """R2E-Gym compares names without their colours, and up to what could be a failure's message."""
    return _COLOUR.sub("", name).partition(" - ")[0]


def _expected(results: Row) -> dict[str, str]:
    return {_comparable(name): results.text(name) for name in results.fields if results.get(name) is not None}


def _test_lists(expected: dict[str, str], log_before: str) -> tuple[list[str], list[str]]:
    """`expected_results` decides the verdict. The lists only say which tests the fix is about."""
    lines = _COLOUR.sub("", log_before).split("\n")
    passed_before = {_comparable(".".join(x.split("::")[1:])) for x in lines if x.startswith("PASSED ")}
    passing = [name for name, status in expected.items() if status == "PASSED"]
    if fixed := [name for name in passing if name not in passed_before]:
        return fixed, [name for name in passing if name in passed_before]
    return passing or list(expected), []


def _fix(commit: Row) -> Iterator[FileChange]:
    for diff in commit.nested_list("file_diffs"):
        header = diff.nested("header")
        path, note = header.nested("file").text("path"), header.text("misc_line", default="")
        # The row holds no content of a binary file.
        if diff.get("is_binary_file") or _TEST_FILE.search(path):
            continue
        stated = diff.nested("index_line", default={}).text("mode", default="") or note[-6:]
        mode = {"100755": EXECUTABLE, "120000": SYMLINK}.get(stated, REGULAR)
        old, new = (_blob(diff.text(f"{side}_file_content", default=""), mode) for side in ("old", "new"))
        if stated != "160000":  # Nor that of a submodule.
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

"""Multi-SWE-bench: pull requests in several languages, whose images hold the fix and the test scripts."""

from collections.abc import Mapping
from typing import Any

from repairgym.datasets.formats.scripts import CONDA, applying, eval_script
from repairgym.datasets.row import Row
from repairgym.patches.paths import REPO_ROOT

FIX_PATCH, FIX_SCRIPT = "/home/fix.patch", "/home/fix-run.sh"


def matches(row: Row) -> bool:
    return row.get("fix_patch") is not None and row.get("base") is not None


def instance_id(row: Row) -> str:
    """Tasks and predictions alike name their pull request."""
    given = row.text("instance_id", default="")
    return given or f"{row.text('org')}__{row.text('repo')}-{row.whole_number('number')}"


def columns(row: Row) -> dict[str, Any]:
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
        "image": row.get("image") or _image(row),
        "hidden_paths": [f"/home/{name}" for name in ("test.patch", "run.sh", "test-run.sh")] + [FIX_SCRIPT],
        "leak_paths": [FIX_PATCH],
        **_layout(row),
    }


def _image(row: Row) -> str:
    """The set's harness has another prefix for images that serve a range of pull requests, or a release."""
    prefix = "envagent" if row.get("number_interval") or row.get("tag") else "mswebench"
    return f"{prefix}/{row.text('org')}_m_{row.text('repo')}:pr-{row.whole_number('number')}".lower()


def _layout(row: Row) -> dict[str, Any]:
    """Rows on SWE-bench's images hold their test command in `base.ref`. No git ref has a space."""
    command = row.nested("base").text("ref", default="").strip()
    if " " in command:
        setup = [CONDA, applying(row.text("test_patch"))]
        return {"eval_script": eval_script([command], folder=REPO_ROOT, setup=setup)}
    workdir = f"/home/{row.text('repo')}"
    # That script applies the test patch itself.
    return {"workdir": workdir, "eval_script": eval_script(["bash /home/test-run.sh"], folder=workdir)}


def must_not_fail(row: Row) -> list[str]:
    """The tests that passed before the fix: with the hidden tests or, failing a result there, without."""

    def having(stage: str, status: str) -> set[str]:
        results = None if row.get(stage) is None else row.nested(stage)
        return set() if results is None or results.get(status) is None else set(results.texts(status))

    earlier = having("run_result", "passed_tests") - having("test_patch_result", "failed_tests")
    return sorted(earlier | having("test_patch_result", "passed_tests"))


def _names(row: Row, field: str) -> list[str]:
    """In a table every row has every row's names, with null for those that are not its own."""
    tests: Mapping[str, object] = {} if row.get(field) is None else row.nested(field).fields
    return [name for name, statuses in tests.items() if statuses is not None]

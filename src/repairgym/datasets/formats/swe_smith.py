"""SWE-smith: one image a repository, and a `patch` that puts the bug in."""

import re
from typing import Any

from repairgym.datasets.formats.reversal import reverse_patch
from repairgym.datasets.row import Row

_ID = re.compile(r"(?P<owner>[^_/]+)__(?P<name>[^/]+?)\.(?P<commit>[0-9a-f]{8})\.")
_UNITTEST = re.compile(r"(?P<method>test\w*) \((?P<module>[\w.]+?)\.\w+(\.(?P=method))?\)")


def matches(row: Row) -> bool:
    """Other sets have `image_name` too, and to reverse their fixes would spoil them silently."""
    is_named_so = isinstance(name := row.get("instance_id"), str) and _ID.match(name)
    return bool(is_named_so) and row.get("image_name") is not None and not row.get("test_patch")


def columns(row: Row) -> dict[str, Any]:
    origin = _ID.match(row.text("instance_id"))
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

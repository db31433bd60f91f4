"""Classic SWE-bench and SWE-Gym: rows that name no image, although one is published under each id."""

import re
from typing import Any

from repairgym.datasets.row import Row
from repairgym.datasets.sources import IMPLIED_IMAGE

SWE_BENCH_IMAGES, SWE_GYM_IMAGES = "swebench", "xingyaoww"
"""The Docker Hub accounts under which the two sets' authors publish."""
_COMMIT = re.compile(r"[0-9a-f]{40}")
_OWN_ENVIRONMENT = ("image", "source", "recipe", "eval_script", "bug_patch", "context_files", "release_fix")


def matches(row: Row) -> bool:
    """Recognises a row as the sets publish it. One that says how to build or run it is left alone."""
    name, repo, commit = (str(row.get(column)) for column in ("instance_id", "repo", "base_commit"))
    return bool(
        re.fullmatch(rf"{re.escape(repo.replace('/', '__'))}-\d+", name, re.IGNORECASE)
        and _COMMIT.fullmatch(commit)
        and all(row.get(column) is not None for column in ("version", "created_at"))
        and not has_own_environment(row)
    )


def has_own_environment(row: Row) -> bool:
    values = (row.get(column) for column in _OWN_ENVIRONMENT)
    return any(value is not None and not (isinstance(value, str) and not value) for value in values)


def columns(row: Row) -> dict[str, Any]:
    # Only SWE-bench has this column. Each set has its own stand-in for the id's two underscores.
    is_swe_bench = row.get("environment_setup_commit") is not None
    account, separator = (SWE_BENCH_IMAGES, "_1776_") if is_swe_bench else (SWE_GYM_IMAGES, "_s_")
    name = row.text("instance_id").replace("__", separator).lower()
    return {"image": f"{account}/sweb.eval.x86_64.{name}:latest", IMPLIED_IMAGE: True}

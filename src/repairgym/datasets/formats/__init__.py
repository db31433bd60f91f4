"""Turning a row of any known set into a `Task`.

Each set has a module with `matches(row)` and `columns(row)`, which says what the set means in `Task`'s own
fields. Rows of SWE-bench 5.x need none. Outside this package, only the rules for reading a set's test logs
ask where a row came from.
"""

from pydantic import ValidationError

from repairgym.datasets.formats import (
    multi_swe_bench,
    r2e_gym,
    swe_bench,
    swe_bench_pro,
    swe_rebench,
    swe_smith,
)
from repairgym.datasets.limits import oversized
from repairgym.datasets.row import Row, shorten
from repairgym.datasets.sources import without_implied_image
from repairgym.task import Recipe, Task

_SETS = [
    (x.matches, x.columns)
    for x in (r2e_gym, multi_swe_bench, swe_rebench, swe_smith, swe_bench_pro, swe_bench)
]
_FOR_THE_SYSTEM = (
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


def parse_task(row: Row) -> Task:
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
        for column in _FOR_THE_SYSTEM:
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

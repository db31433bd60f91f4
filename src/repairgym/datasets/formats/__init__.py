"""Turning a row of any known set into a `Task`.

Each set has a module with `matches(row)` and `columns(row)`, which says what the set means in `Task`'s own
fields. SWE-bench's and SWE-Gym's rows need none. Nothing outside this package asks where a row came from.
"""

from pydantic import ValidationError

from repairgym.datasets.formats import multi_swe_bench, r2e_gym, swe_rebench, swe_smith
from repairgym.datasets.limits import oversized
from repairgym.datasets.row import Row
from repairgym.task import Task

_SETS = [(x.matches, x.columns) for x in (r2e_gym, multi_swe_bench, swe_rebench, swe_smith)]


def parse_task(row: Row) -> Task:
    is_prediction = "model_patch" in row.fields or ("fix_patch" in row.fields and "base" not in row.fields)
    if is_prediction and "problem_statement" not in row.fields:
        raise row.error("this is a prediction, not a task. Give the tasks that it was made for.")
    for column in ("patch", "test_patch", "bug_patch", "fix_patch"):
        if isinstance(patch := row.get(column), str) and (problem := oversized(patch)):
            raise row.error(f"`{column}` {problem}. Leave generated files out of it, or remove this row.")
    # A row that we wrote keeps its set's columns, and must not be converted again.
    if row.get("repairgym_format") is None:
        for matches, columns in _SETS:
            if matches(row):
                row = Row(row.place, row.fields | columns(row))
                break
    try:
        return Task.model_validate(row.fields)
    except ValidationError as error:
        raise row.invalid(error) from None

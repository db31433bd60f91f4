"""A training run's `metrics.jsonl` as charts. Every number in it is plotted, whatever its name."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from repairgym.errors import InputError
from repairgym.versions import parse_stored

_FIRST = ("reward", "resolve_rate", "loss", "reward_terms")
_NOT_MEASURED = ("step", "stage", "repairgym_format")
_HELD_OUT = "held_out"
_SERIES_A_CHART = 6
_Path = tuple[str, ...]


def read_curves(folder: Path) -> dict[str, Any]:
    """A point is a row's position and a value, which is None where it is not finite."""
    steps, stages = [], []
    points = defaultdict[_Path, list[tuple[int, float | None]]](list)
    for position, row in enumerate(_rows(folder / "metrics.jsonl")):
        steps.append(row["step"])
        stages.append(row.get("stage"))
        for path, value in _numbers(row):
            points[path].append((position, value if math.isfinite(value) else None))

    charts = defaultdict[str, list[dict[str, Any]]](list)
    for path, values in sorted(points.items(), key=lambda item: item[0][0] == _HELD_OUT):
        # A held-out figure goes beside the training figure of the same name.
        held_out = path[0] == _HELD_OUT and len(path) > 1
        title, *rest = path[held_out:]
        if title not in _NOT_MEASURED:
            charts[title].append({"name": ".".join(rest), "held_out": held_out, "points": values})
    titles = sorted(charts, key=lambda title: _FIRST.index(title) if title in _FIRST else len(_FIRST))
    starts = [(next(group), stage) for stage, group in groupby(range(len(stages)), stages.__getitem__)]
    # Where each stage counts its steps anew, they are laid end to end.
    restarts = any(later < earlier for earlier, later in pairwise(steps)) or any(
        steps[start] == steps[start - 1] for start, _ in starts[1:]
    )
    return {
        "steps": list(range(1, len(steps) + 1)) if restarts else steps,
        "stages": [(start, str(stage)) for start, stage in starts if stage is not None],
        "charts": [
            {"title": title, "series": charts[title][at : at + _SERIES_A_CHART]}
            for title in titles
            for at in range(0, len(charts[title]), _SERIES_A_CHART)
        ],
    }


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    if not path.exists():
        return
    try:
        with open(path, "rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = parse_stored(line, f"{path}, line {number}")
                except ValueError:
                    if not line.strip() or not line.endswith(b"\n"):  # The trainer may be writing it now.
                        continue
                    row = None
                if not (isinstance(row, dict) and isinstance(row.get("step"), int)):
                    raise InputError(
                        f"{path}, line {number}: expected a JSON object with a `step`. Remove this line."
                    )
                yield row
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check its mode.") from None


def _numbers(row: Mapping[str, Any], above: _Path = ()) -> Iterator[tuple[_Path, float]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _numbers(value, (*above, key))
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield (*above, key), value

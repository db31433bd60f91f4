"""What an export holds, as a value and as a data set card."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repairgym.datasets.exports.atif import own_version
from repairgym.datasets.exports.formats import Format, Group, has_native_calls
from repairgym.datasets.exports.selection import REASONS, describe_dropped
from repairgym.versions import FORMAT_VERSION

_MOST_LISTED = 50


@dataclass(frozen=True)
class ExportReport:
    files: dict[str, Path]
    """By split. An export that is not split has only `train`."""
    card: Path
    rows: dict[str, int]
    """By split."""
    episodes: int
    """How many went into the rows. With those dropped, that is the whole run."""
    dropped: dict[str, int]
    """How many episodes each rule left out."""

    def __str__(self) -> str:
        lines = [f"Wrote {self.rows[split]} rows to {path}." for split, path in self.files.items()]
        if self.dropped:
            total = self.episodes + sum(self.dropped.values())
            lines.append(
                f"Kept {self.episodes} of {total} episodes. Dropped: {describe_dropped(self.dropped)}."
            )
        return "\n".join([*lines, f"The data set card is {self.card}."])


class Summary:
    """Counts of what has been written."""

    def __init__(self) -> None:
        self.rows: Counter[str] = Counter()
        self.outcomes: Counter[str] = Counter()
        self.policies: Counter[str] = Counter()
        self.repositories: dict[str, Counter[str]] = defaultdict(Counter)
        self.rowless = 0
        self.references = 0
        self.log_only = 0
        self.tampering = 0
        self.native = 0
        self.reward = 0.0

    def add(self, split: str, group: Group) -> None:
        for episode in group:
            self.outcomes[episode.outcome] += 1
            self.policies[_without_folder(episode.policy)] += 1
            self.repositories[split][_without_folder(episode.repo)] += 1
            self.references += episode.is_reference
            self.log_only += episode.log_only
            self.tampering += bool(episode.tampering)
            self.native += has_native_calls(episode)
            self.reward += episode.reward or 0.0

    def native_calls_note(self, form: Format) -> str:
        """A template that ignores calls raises nothing, and the set then teaches empty replies."""
        if not (self.native and "chat_template_kwargs" in form.columns):
            return ""
        return (
            f"{self.native} of the {self.outcomes.total()} episodes have native tool calls. A chat template "
            "with no place for tools drops them silently. For such a model, and to train a policy with "
            "`repairgym train`, play with `--tool-calls text`."
        )


def card_text(
    name: str, form: Format, report: ExportReport, summary: Summary, settings: dict[str, Any]
) -> str:
    """Under the name README.md, its header has `datasets` load the folder with the right types."""
    features = [_feature(column, kind) for column, kind in form.columns.items()]
    files = [{"split": split, "path": path.name} for split, path in report.files.items()]
    header = {
        "pretty_name": name,
        "task_categories": ["text-generation"],
        "tags": ["code", "agent", "repairgym"],
        "configs": [{"config_name": "default", "data_files": files, "features": features}],
    }
    origin = [
        f"Episodes of software repair, exported by repairgym {own_version()} as `{form.name}` "
        f"(format version {FORMAT_VERSION}). {form.summary}"
    ]
    if summary.references:
        origin.append(
            f"**{summary.references} of the {report.episodes} episodes replay the task's known fix. They are "
            "not a model's work**, and are marked `is_reference`."
        )
    if summary.log_only:
        origin.append(
            f"{summary.log_only} verdicts rest on console output, which a patch could have forged. "
            "They are marked `log_only`."
        )
    if summary.tampering:
        origin.append(
            f"{summary.tampering} episodes passed in a way that was not believed. `tampering` says why."
        )
    origin.append(summary.native_calls_note(form))
    origin.append("Episodes quote their repositories' code, which stays under its own licences.")
    repositories = [
        (repository, split, count)
        for split, counts in summary.repositories.items()
        for repository, count in counts.items()
    ]
    sections = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]),
        f"# {_text(name)}",
        *origin,
        _table(
            ("split", "file", "rows"), [(x, path.name, report.rows[x]) for x, path in report.files.items()]
        ),
        f"## Episodes\n\nThe mean reward is {summary.reward / report.episodes:.4f}.",
        _table(("outcome", "episodes"), summary.outcomes.most_common()),
        _table(("policy", "episodes"), summary.policies.most_common()),
        _table(("repository", "split", "episodes"), sorted(repositories, key=lambda row: -row[2])),
        f"## Selection\n\n{report.episodes} episodes are kept, and {sum(report.dropped.values())} dropped.",
        _table(
            ("setting", "value"), [(key, json.dumps(value, default=list)) for key, value in settings.items()]
        ),
        _table(
            ("dropped", "episodes"), [(REASONS[x], report.dropped[x]) for x in REASONS if x in report.dropped]
        ),
        "## Columns",
        _table(("column", "type"), list(form.columns.items())),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _without_folder(name: str) -> str:
    """A card may be published, and a repository or a model may be named by its path."""
    return re.sub(r"^(\w+:)?(?:/(?!/)|~/|\.\.?/)(?:.*/)?", r"\1", name.rstrip("/"))


def _feature(column: str, kind: str) -> dict[str, str]:
    return {"name": column, "list" if kind.endswith("[]") else "dtype": kind.removesuffix("[]")}


def _table(headers: Sequence[str], rows: Sequence[Iterable[object]]) -> str:
    if not rows:
        return ""
    lines = [headers, ["---"] * len(headers), *(map(_text, row) for row in rows[:_MOST_LISTED])]
    rest = f"\n\nAnd {len(rows) - _MOST_LISTED} more." if len(rows) > _MOST_LISTED else ""
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + rest


def _text(value: object) -> str:
    """Names come from users' files, and must not be read as markup."""
    return re.sub(r"[\\`*<>|&]|\](?=\()", r"\\\g<0>", " ".join(str(value).split()))

"""Writes an export's files: its rows, and its data set card. Reads the rows back for training."""

import itertools
import json
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pydantic import ValidationError

from repairgym.datasets.exports.formats import (
    SIDES,
    STEP_COLUMNS,
    Fields,
    Format,
    Group,
    has_native_calls,
    own_version,
)
from repairgym.datasets.exports.selection import REASONS, Episodes, describe_dropped, open_episodes
from repairgym.datasets.rows import Row, read_rows, shorten
from repairgym.datasets.trees import Step, is_ahead, sibling_steps, step_pairs
from repairgym.errors import InputError
from repairgym.trajectory import Conversation, Message, Trajectory
from repairgym.versions import FORMAT_VERSION

_GROUP_BYTES = 16_000_000
_GROUP_ROWS = 1000
_MOST_LISTED = 50
_SHARED = ("sample", "policy", "policy_version", "is_reference", "outcome", "reward", "patch")
_ENDING = ("stop_reason", "truncated", "log_only", "script_only", "tampering")
_LACKS_PARTS = "lacks_parts"
_ROLES = ("system", "developer", "user", "assistant", "tool")

logger = logging.getLogger(__name__)

_as_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Writer(Protocol):
    def write(self, row: Fields) -> None: ...

    def close(self) -> None: ...


class _JsonLines:
    def __init__(self, path: Path, form: Format) -> None:
        # A lone surrogate becomes "?", because Arrow refuses a file that holds one.
        self._file = open(path, "w", encoding="utf-8", errors="replace", newline="\n")  # noqa: SIM115
        self._encode: Callable[[Any], str] = json.dumps if form.is_byte_exact else _as_json

    def write(self, row: Fields) -> None:
        self._file.write(self._line(row) + "\n")

    def close(self) -> None:
        self._file.close()

    def _line(self, row: Fields) -> str:
        line = self._encode(row)
        # JSON allows these in a string, but `str.splitlines` would end the row there.
        for character in "\x85\u2028\u2029":
            line = line.replace(character, f"\\u{ord(character):04x}")
        return line


class _JsonArray(_JsonLines):
    _before_row = "[\n"

    def write(self, row: Fields) -> None:
        self._file.write(self._before_row + self._line(row))
        self._before_row = ",\n"

    def close(self) -> None:
        with self._file:
            self._file.write("\n]\n")


class _Parquet:
    """Writes free-form values as Parquet's JSON type. A struct would give a call every tool's arguments."""

    def __init__(self, path: Path, form: Format) -> None:
        import pyarrow
        import pyarrow.parquet

        def schema(json_type: Any) -> Any:
            def arrow_type(kind: str) -> Any:
                if kind.endswith("[]"):
                    return pyarrow.list_(arrow_type(kind.removesuffix("[]")))
                return json_type if kind == "json" else pyarrow.type_for_alias(kind)

            return pyarrow.schema({name: arrow_type(kind) for name, kind in form.columns.items()})

        self._arrow, self._form = pyarrow, form
        self._schema, self._storage = schema(pyarrow.json_()), schema(pyarrow.string())
        self._file = pyarrow.parquet.ParquetWriter(path, self._schema, compression="zstd")
        self._columns: dict[str, list[Any]] = {name: [] for name in form.columns}
        self._rows = self._bytes = 0

    def write(self, row: Fields) -> None:
        for name, kind in self._form.columns.items():
            value = row[name]
            if kind == "json[]":
                value = [_as_json(item).encode(errors="replace") for item in value]
                self._bytes += sum(map(len, value))
            elif kind.endswith("[]"):
                # Python's numbers take many times the room of Arrow's.
                value = self._arrow.array([value], self._storage.field(name).type)
                self._bytes += value.nbytes
            elif kind in ("json", "string"):
                value = self._encoded(_as_json(value) if kind == "json" else value, row)
                self._bytes += len(value)
            self._columns[name].append(value)
        self._rows += 1
        if self._bytes >= _GROUP_BYTES or self._rows >= _GROUP_ROWS:
            self._flush()

    def _encoded(self, text: str, row: Fields) -> bytes:
        try:
            return text.encode(errors="strict" if self._form.is_byte_exact else "replace")
        except UnicodeEncodeError:
            raise InputError(
                f"{row['instance_id']}: its patch holds bytes that are not UTF-8, which Parquet cannot "
                "store as text. Export to a .jsonl file."
            ) from None

    def _flush(self) -> None:
        arrays = []
        for field in self._storage:
            values = self._columns[field.name][: self._rows]
            is_converted = isinstance(values[0], self._arrow.Array)
            arrays.append(
                (self._arrow.chunked_array if is_converted else self._arrow.array)(values, field.type)
            )
        self._columns = {name: [] for name in self._columns}
        self._rows = self._bytes = 0
        self._file.write_table(self._arrow.table(arrays, schema=self._storage).cast(self._schema))

    def close(self) -> None:
        try:
            if self._rows:
                self._flush()
        finally:
            self._file.close()


WRITERS: dict[str, Callable[[Path, Format], Writer]] = {
    ".jsonl": _JsonLines,
    ".json": _JsonArray,
    ".parquet": _Parquet,
}


@dataclass(frozen=True)
class ExportReport:
    files: dict[str, Path]
    """The file of each split. An export that is not split has only `train`."""
    card: Path
    rows: dict[str, int]
    """How many rows each split has."""
    episodes: int
    """How many went into the rows. With those dropped, that is the whole run."""
    dropped: dict[str, int]
    """How many episodes each rule left out."""
    url: str | None = None
    """The address of the data set on the hub, if the export was pushed."""

    def __str__(self) -> str:
        lines = [f"Wrote {self.rows[split]} rows to {path}." for split, path in self.files.items()]
        if self.dropped:
            total = self.episodes + sum(self.dropped.values())
            lines.append(
                f"Kept {self.episodes} of {total} episodes. Dropped: {describe_dropped(self.dropped)}."
            )
        lines.append(f"The data set card is {self.card}.")
        return "\n".join([*lines, f"Pushed to {self.url}"] if self.url else lines)


class ExportTotals:
    """Counts of what has been written."""

    def __init__(self) -> None:
        self.rows: Counter[str] = Counter()
        self.outcomes: Counter[str] = Counter()
        self.policies: Counter[str] = Counter()
        self.repositories: dict[str, Counter[str]] = defaultdict(Counter)
        self.rowless = 0
        self.references = 0
        self.log_only = 0
        self.script_only = 0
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
            self.script_only += episode.script_only
            self.tampering += bool(episode.tampering)
            self.native += has_native_calls(episode)
            self.reward += episode.reward or 0.0

    def native_calls_note(self, form: Format) -> str:
        """Warn of native calls, which a chat template may drop silently, so that replies are empty."""
        if not (self.native and "chat_template_kwargs" in form.columns):
            return ""
        return (
            f"{self.native} of the {self.outcomes.total()} episodes have native tool calls. A chat template "
            "with no place for tools drops them silently. For such a model, export with `--tool-calls text`."
        )


def card_text(
    name: str, form: Format, report: ExportReport, summary: ExportTotals, settings: dict[str, Any]
) -> str:
    """Compose the data set card. As README.md, it has `datasets` load the folder with the right types."""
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
    if summary.script_only:
        origin.append(
            f"{summary.script_only} rewards rest on their task's own script, with no check for tampering. "
            "They are marked `script_only`."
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
        _settings_table(settings),
        _table(
            ("dropped", "episodes"), [(REASONS[x], report.dropped[x]) for x in REASONS if x in report.dropped]
        ),
        "## Columns",
        _table(("column", "type"), list(form.columns.items())),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def card_describes(
    card: str, form: Format, rows: dict[str, int], settings: dict[str, Any], policy: str | None
) -> bool:
    """Tell whether a card is that of such an export, whose files have these numbers of rows."""
    listed = re.search(r"(?m)^\| setting \| value \|(\n\|.*)*", card)
    facts = [f" as `{form.name}` (format", *(f"| {_text(name)} | {count} |" for name, count in rows.items())]
    facts += [f"| {_text(_without_folder(policy))} |"] if policy else []
    return all(fact in card for fact in facts) and (listed[0] if listed else "") == _settings_table(settings)


def _settings_table(settings: dict[str, Any]) -> str:
    rows = [(key, json.dumps(value, default=list)) for key, value in settings.items()]
    return _table(("setting", "value"), rows)


def _without_folder(name: str) -> str:
    """Strip the folder from a repository or model that is named by its path, as a card may be published."""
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
    """Escape a name from a user's file, so that it is not read as markup."""
    return re.sub(r"[\\`*<>|&]|\](?=\()", r"\\\g<0>", " ".join(str(value).split()))


def read_export(path: str | os.PathLike[str]) -> Iterator[Trajectory]:
    """Yield the episodes of an export, with as much of each as its rows hold.

    The parts of an episode are joined. Where some are not at hand, as after a shuffle, `lacks_parts` is true
    of the rest. A preference gives its chosen episode, and then its rejected one.
    """
    parts: list[tuple[Row, Trajectory]] = []
    for row in read_rows(path):
        for side in SIDES if row.get("chosen_outcome") is not None else ("",):
            episode = _episode(row, side)
            if parts and not (row.get("part") and _origin(parts[0][1]) == _origin(episode)):
                yield _joined(parts)
                parts = []
            parts.append((row, episode))
    if parts:
        yield _joined(parts)


def lacks_parts(episode: Trajectory) -> bool:
    return bool(getattr(episode, _LACKS_PARTS, False))


def _origin(episode: Trajectory) -> tuple[str, int]:
    return episode.instance_id, episode.sample


def _joined(parts: Sequence[tuple[Row, Trajectory]]) -> Trajectory:
    rows, (first, *further) = zip(*parts, strict=True)
    numbers = [row.get("part") or 0 for row in rows]
    # Earlier exports did not count an episode's parts.
    is_whole = numbers == list(range(len(rows))) and rows[0].get("parts") in (None, len(rows))
    update = {
        "tokens": [sequence for _, episode in parts for sequence in episode.tokens],
        "further_conversations": [
            Conversation(messages=x.messages, tools=x.tools) for x in further if x.messages
        ],
    }
    joined: Trajectory = first.model_copy(update=update if is_whole else update | {_LACKS_PARTS: True})
    return joined


def read_siblings(source: Episodes) -> Iterator[list[Step]]:
    """Yield the groups of sibling steps in a run's searches, or in a `step-values` export."""
    if file := _file(source):
        steps = (_step(row, "completion", "") for row in read_rows(file))
        points = Counter[tuple[str, int, int]]()
        for point, siblings in itertools.groupby(steps, lambda x: (x.instance_id, x.sample, x.parent)):
            points[point] += 1
            yield list(siblings)
        # Joined exports of one task look the same, and are sound.
        if apart := sum(count > 1 for count in points.values()):
            logger.warning(
                "%s: at %d points the siblings' rows stand apart, so they are taken for other searches'. "
                "If the file was shuffled, sort it by instance_id, sample and parent.",
                os.fspath(file),
                apart,
            )
    else:
        for episode in open_episodes(source):
            yield from sibling_steps(episode)


def read_step_pairs(source: Episodes, min_margin: float = 0.5) -> Iterator[tuple[Step, Step]]:
    """Yield each better and worse sibling, from a `step-preferences` export or as `read_siblings` reads."""
    if (file := _file(source)) and any(
        x.get("chosen_value") is not None for x in itertools.islice(read_rows(file), 1)
    ):
        for row in read_rows(file):
            better, worse = (_step(row, side, f"{side}_") for side in SIDES)
            if is_ahead(better.value, worse.value, min_margin):
                yield better, worse
    else:
        for siblings in read_siblings(source):
            yield from step_pairs(siblings, min_margin)


def _file(source: Episodes) -> str | os.PathLike[str] | None:
    is_file = isinstance(source, str | os.PathLike) and not os.path.isdir(os.path.expanduser(source))
    return source if is_file else None  # type: ignore[return-value]


def _episode(row: Row, side: str) -> Trajectory:
    columns = {name: f"{side}_{name}" if side else name for name in (*_SHARED, *_ENDING)}
    columns |= {"instance_id": "instance_id", "repo": "repo"}
    fields = {name: value for name, column in columns.items() if (value := row.get(column)) not in (None, "")}
    if row.get("input_ids") is not None:
        names = {"ids": "input_ids", "loss_mask": "loss_mask", "logprobs": "logprobs"}
        fields["tokens"] = [{name: row.get(column) for name, column in names.items()}]
    elif side or row.get("messages") is not None:
        replies = side or ("completion" if row.get("completion") is not None else "")
        messages = (
            _messages(row, "prompt") + _messages(row, replies) if replies else _messages(row, "messages")
        )
        fields |= {"messages": messages, "tools": _objects(row, "tools")}
    else:
        raise row.error("this row has neither `messages` nor `input_ids`. Export as messages or tokens.")
    try:
        return Trajectory.model_validate(fields)
    except ValidationError as error:
        raise row.invalid(error) from None


def _step(row: Row, reply_column: str, prefix: str) -> Step:
    if row.get(f"{prefix}value") is None:
        kind = "step-preferences" if prefix else "step-values"
        raise row.error(f"this row has no `{prefix}value`. Give the run, or export it as {kind}.")
    fields = {name: row.get(name) for name in ("instance_id", "sample", "parent", "prompt_ids", "log_only")}
    fields |= {name: row.get(prefix + name) for name in STEP_COLUMNS}
    fields["tools"] = _objects(row, "tools")
    texts = {"prompt": "prompt", "completion": reply_column, "observations": f"{prefix}observations"}
    fields |= {name: _messages(row, column) for name, column in texts.items()}
    try:
        return Step.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        raise row.invalid(error) from None


def _messages(row: Row, column: str) -> list[Message]:
    messages = _objects(row, column)
    if not all("role" in message for message in messages):
        raise row.error("a message has no `role`. Export the run again.")
    # A reply under another name would pass for an observation, and never be trained on.
    if others := [message["role"] for message in messages if message["role"] not in _ROLES]:
        raise row.error(f"a message has the `role` {shorten(others[0])}. Give one of {', '.join(_ROLES)}.")
    return messages


def _objects(row: Row, column: str) -> list[dict[str, Any]]:
    """Read a column that is a list of objects. Parquet gives each of them as JSON text."""
    given: Any = row.get(column) or []
    try:
        items = [json.loads(item) if isinstance(item, str) else item for item in given]
    except (ValueError, TypeError, RecursionError):
        items = [None]
    if not all(isinstance(item, dict) for item in items):
        raise row.error(f"`{column}` is not a list of objects. Export the run again.")
    return items

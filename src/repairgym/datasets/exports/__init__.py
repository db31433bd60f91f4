"""Implements `export`, which writes a run as training data."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from repairgym.conversation import in_native_form, in_text_form
from repairgym.datasets.exports.files import (
    WRITERS,
    ExportReport as ExportReport,
    ExportTotals,
    card_describes,
    card_text,
)
from repairgym.datasets.exports.formats import FORMATS, HARNESS_MESSAGES, Format, Group
from repairgym.datasets.exports.hub import HubTarget
from repairgym.datasets.exports.selection import (
    REASONS,
    Episodes,
    Filters,
    check_number,
    describe_dropped,
    open_episodes,
    preference_pairs,
    repository_name,
    select_episodes,
)
from repairgym.datasets.outputs import Output, digest_of, name_from, other_job, real_path
from repairgym.datasets.rows import read_rows
from repairgym.datasets.runs import Run, run_files
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.trajectory import Trajectory, is_given

log = logging.getLogger(__name__)

_ADVICE = {
    "error": "`repairgym view` shows their causes, and the same rollout command plays them again.",
    "not_audited": "Run `repairgym audit` on the tasks, and give its --out file as --audit.",
    "no_replies": "Only --format predictions needs none.",
    "conversations": "`repairgym train --method dpo` learns from such episodes, given the run.",
    "no_tokens": "Use --format messages.",
    "unpaired": "A pair is a task's better and worse sample: raise --samples, or lower --min-margin.",
    "no_tree": "Steps come from `repairgym rollout --search`.",
    "no_steps": "A pair is two replies that fared differently: raise --search-budget, or lower --min-margin.",
}
"""The advice for an export with no rows, by the last rule that dropped an episode."""


def export(
    run: Episodes,
    *,
    format: str = "messages",
    out: str | os.PathLike[str],
    all_paths: bool = False,
    drop_duplicates: bool = False,
    test_fraction: float = 0.0,
    seed: int = 0,
    min_margin: float = 0.5,
    tool_calls: str | None = None,
    push: str | None = None,
    public: bool = False,
    overwrite: bool = False,
    **filters: Any,
) -> ExportReport:
    """Stream a run's graded episodes to a .jsonl, .json or .parquet file, whole or not at all, with a card.

    `format` is `messages`, `tokens`, `preference`, `step-values`, `step-preferences`, `predictions` or
    `atif`. The filters are `exclude`, `drop_flags`, `min_mutants_caught`, `audit`, `tampering`, `outcomes`,
    `min_reward`, `max_reward`, `drop_truncated`, `max_steps`, `max_chars`, `max_context` and
    `max_per_task`. With `all_paths`, each finished path of a search is an
    episode. With `test_fraction`, that share of the repositories goes to NAME-test and the rest to
    NAME-train. The rewards or values of a pair differ by `min_margin` or more. `tool_calls` converts
    the conversations of `messages` and `preference` to the `native` or the `text` form.
    `push` names a data set on the Hugging Face hub, as OWNER/NAME, to upload the finished files to. It is
    private unless `public` is set.
    """
    if format not in FORMATS:
        raise InputError(f"There is no export format {format!r}. Give one of: {', '.join(FORMATS)}.")
    check_number("test_fraction", test_fraction, "from 0 to below 1", lambda x: 0 <= x < 1)
    check_number("min_margin", min_margin, "of 0 or more", lambda x: x >= 0)
    form, is_paired = FORMATS[format], format == "preference"
    if all_paths and form.needs == "tree":
        raise InputError(f"The format {format} holds every path of a search already. Leave out --all-paths.")
    if tool_calls and (tool_calls not in ("native", "text") or format not in ("messages", "preference")):
        raise InputError(
            "--tool-calls is native or text, and converts only the formats messages and preference."
        )
    if public and push is None:
        raise InputError("--public is for a push. Give --push OWNER/NAME too, or leave it out.")
    chosen = Filters.load(**filters)
    hub = None if push is None else HubTarget(push, public=public, overwrite=overwrite)
    episodes = open_episodes(run)
    path = Path(out).expanduser().absolute()
    files, card = _files(path, bool(test_fraction)), Path(f"{path}.card.md")
    settings = chosen.describe() | ({"test_fraction": test_fraction, "seed": seed} if test_fraction else {})
    if drop_duplicates:
        settings["drop_duplicates"] = True
    if all_paths:
        settings["all_paths"] = True
    if tool_calls:
        settings["tool_calls"] = tool_calls
    if format == "messages" and _is_from_harness(episodes):
        form = HARNESS_MESSAGES
    if format == "step-preferences":
        form = replace(form, rows=partial(form.rows, min_margin=min_margin))
    if is_paired or format == "step-preferences":
        settings["min_margin"] = min_margin
    stored = episodes if isinstance(episodes, Run) else Run({}, None, ())
    policy = stored.config.get("policy")

    def is_own() -> bool:
        rows = {file.name: sum(1 for _ in read_rows(file)) for file in files.values()}
        return card_describes(card.read_text("utf-8"), form, rows, settings, policy)

    source = (name_from(path, stored.path), policy, stored.config.get("tasks"))
    output = Output(
        path,
        ("export", format, json.dumps(settings, default=list), source),
        files=[*files.values(), card],
        inputs=[*chosen.benchmarks, chosen.audit, *run_files([stored.path])],
        overwrite=overwrite,
        is_own=is_own,
    )

    dropped: Counter[str] = Counter()
    selected = select_episodes(
        episodes,
        chosen,
        dropped,
        needs=form.needs,
        by_task=is_paired,
        drop_duplicates=drop_duplicates,
        all_paths=all_paths,
    )
    groups: Iterator[Group] = ((episode,) for episode in selected)
    if is_paired:
        groups = preference_pairs(selected, min_margin, dropped)
    if tool_calls:
        groups = (tuple(_converted(x, is_native=tool_calls == "native") for x in group) for group in groups)
    with output.replacing() as [*written, partial_card]:
        partials = dict(zip(files, written, strict=True))
        summary = _write(groups, form, partials, path.suffix.lower(), test_fraction, seed)
        if summary.rowless:
            dropped["no_steps"] = summary.rowless
        _require_rows(summary, files, dropped)
        if stored is not episodes:  # Only the rows tell whether loose episodes are the same ones again.
            for split, file in files.items():
                if output.has_earlier(file) and digest_of(file) != digest_of(partials[split]):
                    raise other_job(file, "other episodes")
        report = ExportReport(files, card, dict(summary.rows), summary.outcomes.total(), dict(dropped))
        text = card_text(path.stem, form, report, summary, settings)
        partial_card.write_text(text, "utf-8", errors="replace")
    if note := summary.native_calls_note(form):
        log.warning(note)
    return replace(report, url=hub.push({x.name: x for x in files.values()}, card)) if hub else report


def _is_from_harness(episodes: Iterable[Trajectory]) -> bool:
    """Tell whether prompts may hold replies. A run's settings decide, so its shards get equal columns."""
    if isinstance(episodes, Run):
        return bool(episodes.config.get("harness"))
    return isinstance(episodes, Sequence) and any(
        x.further_conversations or any(map(is_given, x.messages)) for x in episodes
    )


def _converted(episode: Trajectory, *, is_native: bool) -> Trajectory:
    if not any(each.tools for each in episode.conversations()):
        return episode
    convert = in_native_form if is_native else in_text_form
    first, *further = (
        convert(x.messages, x.tools) if x.tools else x.messages for x in episode.conversations()
    )
    pairs = zip(episode.further_conversations, further, strict=True)
    update = {"further_conversations": [each.model_copy(update={"messages": x}) for each, x in pairs]}
    return episode.model_copy(update=update | {"messages": first, "native_calls": is_native})


def _write(
    groups: Iterator[Group], form: Format, paths: dict[str, Path], suffix: str, fraction: float, seed: int
) -> ExportTotals:
    summary = ExportTotals()
    with ExitStack() as stack:
        writers = {x: stack.enter_context(closing(WRITERS[suffix](paths[x], form))) for x in paths}
        for group in groups:
            split = _split_of(group[0], fraction, seed)
            before = summary.rows[split]
            for row in form.rows(*group):
                writers[split].write(row)
                summary.rows[split] += 1
            if summary.rows[split] > before:
                summary.add(split, group)
            else:
                summary.rowless += 1
    return summary


def _split_of(episode: Trajectory, test_fraction: float, seed: int) -> str:
    """Choose a split by the repository's name and the seed alone, so that it is the same in every export."""
    if not test_fraction:
        return "train"
    draw = int(content_key(seed, repository_name(episode.repo) or episode.instance_id)[:13], 16) / 16**13
    return "test" if draw < test_fraction else "train"


def _files(path: Path, is_split: bool) -> dict[str, Path]:
    if path.suffix.lower() not in WRITERS:
        raise InputError(f"{path}: give a file whose name ends in .jsonl, .json or .parquet.")
    paths = (
        {x: path.with_stem(f"{path.stem}-{x}") for x in ("train", "test")} if is_split else {"train": path}
    )
    return {split: real_path(each) for split, each in paths.items()}


def _require_rows(summary: ExportTotals, files: dict[str, Path], dropped: Counter[str]) -> None:
    """Refuse an empty export or split: no trainer can load it, and it must not replace a good one."""
    if not summary.rows:
        if not dropped:
            raise InputError(
                "The run has no episodes, so nothing was written. Run `repairgym rollout` first."
            )
        last_rule = next(name for name in reversed(REASONS) if dropped[name])
        if last_rule == "unpaired" and dropped["conversations"]:
            last_rule = "conversations"
        raise InputError(
            f"No episode is left, so nothing was written. Dropped: {describe_dropped(dropped)}. "
            + _ADVICE.get(last_rule, "Loosen the filters.")
        )
    for split in files.keys() - summary.rows.keys():
        count = sum(map(len, summary.repositories.values()))
        raise InputError(
            f"No repository of {count} falls in the {split} split, so nothing was written. "
            "Give another --seed or --test-fraction; a split needs at least two repositories."
        )

"""Defines the commands for predictions: `eval`, `merge`, `compare` and `select`.

`eval` also reads a command line that was written for `python -m swebench.harness.run_evaluation`.
"""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

import repairgym
from repairgym.cli import options
from repairgym.errors import InputError

if TYPE_CHECKING:
    from repairgym.harness.evaluation.evaluate import Graded


_DEFAULT_DATASET = "SWE-bench/SWE-bench_Lite"
_ID_FLAGS = ("-i", "--instance_ids")

_SHORT_NAMES = {
    **dict.fromkeys(("swe-bench", "swebench", "swe_bench"), "SWE-bench/SWE-bench"),
    **dict.fromkeys(
        ("lite", "swe-bench-lite", "swebench-lite", "swe_bench_lite", "swe-bench_lite"), _DEFAULT_DATASET
    ),
}
_KEPT = "images stay in the store until `repairgym images prune`"
_NAMED = "a row's `image` names its image, and --rebuild builds from source instead"
_IGNORED = {
    "--open_file_limit": "sandboxes inherit the limit that `ulimit -n` sets",
    **dict.fromkeys(("--cache_level", "--clean"), _KEPT),
    **dict.fromkeys(
        ("--namespace", "-n", "--force_rebuild", "--instance_image_tag", "--env_image_tag"), _NAMED
    ),
}
_REFUSED_IF_TRUE = {
    "--modal": "repairgym grades on this machine. Leave the flag out; --shard spreads the work over several",
    "--rewrite_reports": (
        "every run rewrites the reports, and grades only what has no verdict yet. Leave the flag out, or use "
        "`repairgym merge DIR --out DIR` to grade nothing"
    ),
}
_SIDE = "Each is the --out folder of rollout or eval, or a report of SWE-bench's."
_MOST_GROUPS, _MOST_TASKS = 15, 10
_VERIFIERS = (
    "regression[:SECONDS], vote, reproduction:POLICY, distinguish:POLICY, judge:POLICY, value:DIR or "
    "python:module:object. Repeat it for an order of your own, in place of --method."
)


class OfficialCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(_translated(args)))


def _translated(arguments: list[str]) -> Iterator[str]:
    """Give each of `-i`'s values a flag of its own, and take out the flags that mean nothing here."""
    left = arguments[::-1]
    while left:
        flag, equals, value = (argument := left.pop()).partition("=")
        if flag in _IGNORED or flag in _REFUSED_IF_TRUE:
            if not equals and left and not left[-1].startswith("-"):
                value = left.pop()
            if flag in _IGNORED:
                options.say(f"{flag} is ignored: {_IGNORED[flag]}.", "yellow")
            elif value.lower() not in ("no", "false", "f", "n", "0"):
                raise InputError(f"{flag} is not supported: {_REFUSED_IF_TRUE[flag]}.")
        elif argument in _ID_FLAGS and left:
            yield from (argument, left.pop())
            while left and not left[-1].startswith("-"):
                yield from (argument, left.pop())
        else:
            yield argument


def task_source(dataset_name: str, split: str | None) -> tuple[str, str | None]:
    """Turn `-d` and `-s` into a source and a split. As in the official harness, a file has no split."""
    path = Path(dataset_name).expanduser()
    if dataset_name.startswith("hf:"):
        return dataset_name, split
    if (in_folder := path / f"{split or 'test'}.parquet").is_file():
        return str(in_folder), None
    if dataset_name == "starter" or path.is_file() or path.suffix in (".json", ".jsonl", ".gz", ".parquet"):
        return dataset_name, None
    return f"hf:{_SHORT_NAMES.get(dataset_name.lower(), dataset_name)}", split


@dataclass(frozen=True, kw_only=True)
class _Choice(options.BuildChoice):
    """The flags that choose tasks, with the official harness's names for them too."""

    split: Annotated[str | None, typer.Option("--split", "-s", help=options.SPLIT)] = None
    ids: Annotated[
        list[str] | None,
        typer.Option("--ids", *_ID_FLAGS, help=f"{options.IDS} After -i, spaces do too."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class _Execution(options.Execution):
    workers: Annotated[int | None, typer.Option("--workers", "--max_workers", help=options.WORKERS)] = None


def evaluate(
    predictions: Annotated[
        list[str],
        typer.Option(
            *("--predictions", "--predictions_path", "-p"),
            help="A predictions file, or `gold` for the reference patches. Repeat it for more samples.",
        ),
    ],
    tasks: Annotated[str | None, typer.Argument(metavar="TASKS", help=options.TASKS)] = None,
    out: Annotated[
        Path | None, typer.Option(help=f"The folder for the results. {options.RESUMES}", metavar="DIR")
    ] = None,
    rules: Annotated[
        str, typer.Option(help="strict, or a leaderboard's: swebench or multi-swe-bench.")
    ] = "strict",
    full_suite: options.FullSuite = False,
    timeout: Annotated[
        int | None,
        typer.Option("--timeout", "-t", help="Seconds for a patch's tests, one or all."),
    ] = None,
    *,
    execution: _Execution,
    choice: _Choice,
    dataset_name: Annotated[
        str | None,
        typer.Option("--dataset_name", "--dataset", "-d", help="As TASKS; a hub name needs no hf: here."),
    ] = None,
    run_id: Annotated[
        str | None, typer.Option("--run_id", "-id", help="Put the files where SWE-bench's harness does.")
    ] = None,
    report_dir: Annotated[
        Path | None,
        typer.Option("--report_dir", help="Where the copy of the report, MODEL.RUN_ID.json, goes."),
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Grade predictions, and write SWE-bench's reports. Takes the official harness's flags too."""
    from repairgym.harness.evaluation.evaluate import official_folder

    if tasks is not None and dataset_name is not None:
        raise InputError("The tasks are named twice. Give TASKS or --dataset_name, not both.")
    if tasks is None:
        if dataset_name is None and run_id is None:
            raise InputError("No tasks are named. Give a task file, `starter`, or hf:NAME.")
        tasks, split = task_source(dataset_name or _DEFAULT_DATASET, choice.split)
        choice = replace(choice, split=split)
    if out is None and run_id is None:
        out, report_dir = report_dir, None
    if not (folder := out or (run_id and official_folder(run_id))):
        raise InputError("There is no folder for the results. Give --out DIR, or --run_id NAME.")
    if "gold" in predictions and len(predictions) > 1:
        raise InputError("`gold` cannot join other predictions. Give it alone, or ./gold for a file.")
    # `evaluate` takes the shard itself, so that its report knows of the other shards' tasks.
    shard, selected = options.parse_shard(choice.shard), replace(choice, shard=None).load(tasks)
    with options.resumable(), options.outcomes("Grading", "predictions") as (show, say):
        report = repairgym.evaluate(
            selected,
            predictions[0] if len(predictions) == 1 else predictions,
            out=out,
            rules=rules,  # type: ignore[arg-type]  # Checked there.
            full_suite=bool(full_suite),
            timeout=timeout,
            shard=shard,
            run_id=run_id,
            report_dir=report_dir,
            overwrite=overwrite,
            on_result=lambda graded: say(_summary(graded)),
            on_progress=show,
            **vars(execution),
        )
    is_narrowed = choice.ids or choice.limit or choice.drop_flags or choice.min_mutants_caught is not None
    _finish(report, folder, every_task_selected=not is_narrowed)


def merge(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="The --out folder of each shard.")],
    out: Annotated[Path, typer.Option(help="The folder for the joined results.")],
    overwrite: options.Overwrite = False,
) -> None:
    """Join the results of an evaluation's shards into one report."""
    _finish(repairgym.merge_reports(folders, out=out, overwrite=overwrite), out, every_task_selected=True)


def _summary(graded: "Graded") -> str:
    reason = graded.reason.partition("\n")[0][:300]
    return f"{options.sample_name(graded.instance_id, graded.sample)}: {graded.outcome}. {reason}".strip()


def _finish(report: dict[str, Any], folder: Path, every_task_selected: bool) -> NoReturn:
    kinds = ("total", "submitted", "resolved", "unresolved", "empty_patch", "error")
    rows = [
        [repo, *(row[kind] for kind in kinds), options.rate(row["resolve_rate"])]
        for repo, row in report["by_repository"].items()
    ]
    rows.append(
        ["all", *(report[f"{kind}_instances"] for kind in kinds), options.rate(report["resolve_rate"])]
    )
    options.table(("repository", *kinds, "resolved of graded (95% interval)"), rows)
    if parts := report["security"]:
        headers = ("security tasks", "pass the functional tests", "pass the security tests", "resolved")
        cells = [options.rate(parts[f"{kind}_rate"]) for kind in ("functional", "security", "resolve")]
        options.table(headers, [[parts["resolve_rate"]["tasks"], *cells]])
    if (most := len(rates := report["pass_at_k"])) > 1:
        shown = [str(k) for k in sorted({1, 2, 5, 10, 50, 100, most}) if k <= most]
        rows = [[k, rates[k]["tasks"], options.rate(rates[k])] for k in shown]
        options.table(("k", "tasks", "pass@k (95% interval)"), rows)
        options.say("The table by repository counts each task's first sample.")
    if bounds := report["resolve_rate_of_all"]:
        is_open = bounds["at_least"] != bounds["at_most"]
        rest = f", and up to {bounds['at_most']:.1%} once all have a verdict" if is_open else ""
        resolved, total = report["resolved_instances"], report["total_instances"]
        options.say(
            f"Resolved under the {report['rules']} rules: {resolved} of all {total} tasks, "
            f"or {bounds['at_least']:.1%}{rest}."
        )
        if missing := total - report["submitted_instances"]:
            options.say(f"Tasks with no prediction, which count as failed there: {missing}.")
    if parts := [f"{n} {x}" for x in ("patch_failed", "timeout") if (n := report["outcomes"].get(x))]:
        options.say(f"Predictions that count as unresolved: {', '.join(parts)}.")
    notes = {
        "errors": "Errors, which are not the model's failures, and which the same command tries again",
        "rule_differences": "Verdicts that differ under the strict rules",
        "dropped_edits": "Patches graded without their edits to tests or the runner",
        "tampering": "Passes that were not believed",
        "mended": "Patches mended before they applied",
        "log_only": "Verdicts that rest on a log alone",
        **({"unmatched_ids": "Predictions for none of these tasks"} if every_task_selected else {}),
        "pending_ids": "Tasks still to grade",
    }
    for key, note in notes.items():
        if report[key]:
            options.say(f"{note}: {len(report[key])} (`{key}`).", "yellow")
    if others := report["other_shard_instances"]:
        options.say(f"Tasks of other shards: {others}. Share this --out with them, or use `repairgym merge`.")
    options.say(f"The {'partial ' if report['partial'] else ''}report is in {folder / 'report.json'}.")
    strict_failed = any(row["strict"] == "error" for row in report["rule_differences"])
    raise typer.Exit(1 if report["errors"] or strict_failed else 0)


Audit = Annotated[
    str | None,
    typer.Option(help="The --out file of an audit that was done after the run.", metavar="TASKS"),
]


@dataclass(frozen=True, kw_only=True)
class Pairing:
    """The flags that decide which tasks a comparison covers."""

    tasks: Annotated[
        str | None, typer.Option("--tasks", help="Compare on this set alone.", metavar="TASKS")
    ] = None
    ids: options.Ids = None
    audit: Audit = None
    allow_changed: Annotated[
        bool, typer.Option("--allow-changed", help="Also compare tasks whose rows differ under one id.")
    ] = False

    def arguments(self) -> dict[str, Any]:
        return vars(self) | {"ids": options.task_ids(self.ids)}

    def words(self) -> Iterator[str]:
        for flag, values in (("--tasks", [self.tasks]), ("--ids", self.ids or ()), ("--audit", [self.audit])):
            yield from (word for value in values if value for word in (flag, value))
        yield from ["--allow-changed"] * self.allow_changed


def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help=f"The baseline. {_SIDE}")],
    b: Annotated[Path, typer.Argument(metavar="B", help="What is compared with it.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole report as JSON.")] = False,
    *,
    pairing: Pairing,
) -> None:
    """Compare two runs or evaluations task by task, with a paired test."""
    from repairgym.harness.evaluation.comparison import conclusion

    report = repairgym.compare(a, b, **pairing.arguments())
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        _show_comparison(report)
        print(conclusion(report))
    for note in report["notes"]:
        options.say(note, "yellow")
    if not as_json and (folder := next((x for x in (b, a) if x.is_dir()), None)):
        words = ["repairgym", "view", folder, "--against", a if folder is b else b, *pairing.words()]
        order = "" if folder is b else ", on which A and B change places"
        options.say(f"For a page with every task{order}: {shlex.join(map(str, words))}")


def _show_comparison(report: dict[str, Any]) -> None:
    a, b, reward = report["a"], report["b"], report["reward_difference"]
    rows: list[Sequence[object]] = [
        (key, a[key], b[key]) for key in ("name", "policy", "episodes") if a[key] or b[key]
    ]
    if report["difference"]:
        rows.append(("resolved", options.rate(a["resolve_rate"]), options.rate(b["resolve_rate"])))
    if reward:
        rows.append(("mean reward", f"{a['reward']:.3f}", f"{b['reward']:.3f}"))
    for kind in a["cost"] | b["cost"]:
        rows.append(
            (kind.replace("_", " ") + " an episode", _cost(a["cost"].get(kind)), _cost(b["cost"].get(kind)))
        )
    for key, values in report["settings"].items():
        rows += [(key, *(json.dumps(values[side])[:60] for side in "ab"))] * (key != "policy")
    options.table((f"tasks compared: {len(report['tasks'])}", "A", "B"), rows)
    for title, groups in (("repository", report["by_repository"]), ("audit flag", report["by_audit_flag"])):
        if len(groups) > (title == "repository"):
            largest = sorted(groups.items(), key=lambda x: -x[1]["difference"]["tasks"])[:_MOST_GROUPS]
            cells = (
                (
                    x,
                    y["difference"]["tasks"],
                    f"{y['a']:.1%}",
                    f"{y['b']:.1%}",
                    y["won"],
                    y["lost"],
                    _points(y["difference"]),
                )
                for x, y in largest
            )
            title += f" (the largest {_MOST_GROUPS} of {len(groups)})" * (len(groups) > _MOST_GROUPS)
            options.table((title, "tasks", "A", "B", "won", "lost", "B less A"), cells)
    if found := report["difference"]:
        headers = ("B won", "B lost", "both resolve", "neither", "tied otherwise")
        options.table(headers, [list(report["results"].values())])
        listed = {title: names for title in ("won", "lost") if (names := report[f"{title}_ids"])}
        for title, names in listed.items():
            rest = f", and {len(names) - _MOST_TASKS} more" * (len(names) > _MOST_TASKS)
            options.say(f"B {title}: {', '.join(names[:_MOST_TASKS])}{rest}.")
        print(f"Resolved, B less A, with its 95% interval: {_points(found)} points, {_p(found)}.")
    if reward:
        print(
            "Mean reward, B less A: {value:+.3f} ({low:+.3f} to {high:+.3f}),".format(**reward),
            f"{_p(reward)}.",
        )


def _cost(cost: dict[str, float] | None) -> str:
    if not cost:
        return "not recorded"
    mean, fix = (x and f"{x:,.{int(x < 100)}f}" for x in (cost["per_episode"], cost["per_resolved"]))
    return f"{mean} ({fix} a fix)" if fix else str(mean)


def _points(found: dict[str, float]) -> str:
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * found[x] for x in ("value", "low", "high")))


def _p(found: dict[str, float]) -> str:
    return "p < 0.0001" if found["p_value"] < 1e-4 else f"p = {found['p_value']:.3g}"


def select(
    tasks: options.Tasks,
    predictions: Annotated[
        list[str],
        typer.Option(
            "--predictions", "-p", help="A predictions file, or a rollout or eval folder. May be repeated."
        ),
    ],
    out: Annotated[Path, typer.Option(help=f"The file for the chosen patches. {options.RESUMES}")],
    method: Annotated[str | None, typer.Option(help="hybrid (the default), agentless or s-star.")] = None,
    policy: Annotated[
        str | None, typer.Option(help="The policy that writes tests and inputs.", metavar="SPEC")
    ] = None,
    judge: Annotated[
        str | None, typer.Option(help="hybrid's judge, if not judge:POLICY.", metavar="SPEC")
    ] = None,
    verifiers: Annotated[list[str] | None, typer.Option(help=_VERIFIERS, metavar="SPEC")] = None,
    seed: Annotated[int | None, typer.Option(help="For ties, and for the model's answers.")] = None,
    base_url: options.BaseUrl = None,
    overwrite: options.Overwrite = False,
    *,
    settings: options.Configured,
    choice: options.BuildChoice,
) -> None:
    """Choose one patch a task out of many, without the hidden tests."""
    from repairgym.inference.selection import report_file

    selected = choice.load(tasks)
    with options.resumable(), options.progress("Selecting", len(selected)) as advance:
        report = repairgym.select(
            selected,
            predictions,
            out=out,
            method=method,
            policy=policy,
            judge=judge,
            verifiers=verifiers or None,
            on_result=lambda chosen: advance(f"{chosen.instance_id}: {_selection_summary(chosen.details)}"),
            seed=seed,
            base_url=base_url,
            overwrite=overwrite,
            **vars(settings),
        )
    totals = report["verifiers"]
    columns = ("scores", "abstentions", "failed_tasks", "prompt_tokens", "sampled_tokens")
    headers = ("verifier", *(column.replace("_", " ") for column in columns))
    options.table(headers, [(name, *(total[x] for x in columns)) for name, total in totals.items()])
    if rates := report["rates"]:
        options.table(
            ("resolved by", "rate"), [(x, _shown(rates[x])) for x in ("chosen", "random", "oracle")]
        )
        rows = [(k, _shown(best), _shown(rates["pass_at_k"][k])) for k, best in rates["best_at_k"].items()]
        options.table(("k", "best@k", "pass@k"), rows)
    if report["missing_ids"]:
        options.say(f"Tasks with no candidate: {len(report['missing_ids'])}.", "yellow")
    if failed := report["error_ids"] or any(total["failed_tasks"] for total in totals.values()):
        options.say("Some tasks or verifiers failed. The same command tries those again.", "yellow")
    options.say(f"The chosen patches are in {out}, and every score is in {report_file(out)}.")
    raise typer.Exit(1 if failed else 0)


def _selection_summary(entry: dict[str, Any]) -> str:
    if "error" in entry:
        return f"error. {entry['error']}"
    rows = entry["candidates"]
    chosen, tied = rows[entry["chosen"]], len(entry["tied"])
    lot = f", by lot among {tied}" if tied > 1 else ""
    lines = [f"sample {chosen['sample']} of {chosen['source']}{lot}. {chosen['flaw']}".strip()]
    for name in entry["failed_verifiers"]:
        reason = next(row["abstentions"][name] for row in rows if name in row["abstentions"])
        lines.append(f"  {name} failed, and abstains: {reason}")
    return "\n".join(lines)


def _shown(rate: dict[str, float]) -> str:
    return f"{options.rate(rate)} of {rate['tasks']}"

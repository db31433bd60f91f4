"""`repairgym eval` and `repairgym merge`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

import repairgym
from repairgym.cli import display, official, options

if TYPE_CHECKING:
    from repairgym.harness.evaluation import Graded


@dataclass(frozen=True, kw_only=True)
class _Choice(options.BuildChoice):
    """With the official harness's names too."""

    split: Annotated[str | None, typer.Option("--split", "-s", help=options.SPLIT)] = None
    ids: Annotated[
        list[str] | None,
        typer.Option(
            "--ids", *official.ID_FLAGS, help=f"Only these tasks. {options.COMMAS} After -i, spaces do too."
        ),
    ] = None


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
    full_suite: Annotated[
        bool,
        typer.Option("--full-suite", help="Also run the other tests that pass with the reference patch."),
    ] = False,
    timeout: Annotated[
        int | None,
        typer.Option("--timeout", "-t", help="Seconds for a patch's tests, one or all."),
    ] = None,
    backend: options.Backend = "auto",
    workers: Annotated[int | None, typer.Option("--workers", "--max_workers", help=options.WORKERS)] = None,
    executor: options.Executor = "local",
    *,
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
) -> None:
    """Grade predictions, and write SWE-bench's reports. Takes the official harness's flags too."""
    from repairgym.harness.evaluation import official_folder

    if tasks is not None and dataset_name is not None:
        raise repairgym.InputError("The tasks are named twice. Give TASKS or --dataset_name, not both.")
    if tasks is None:
        if dataset_name is None and run_id is None:
            raise repairgym.InputError("No tasks are named. Give a task file, `starter`, or hf:NAME.")
        tasks, split = official.task_source(dataset_name or official.DEFAULT_DATASET, choice.split)
        choice = replace(choice, split=split)
    if out is None and run_id is None:
        out, report_dir = report_dir, None
    if not (folder := out or (run_id and official_folder(run_id))):
        raise repairgym.InputError("There is no folder for the results. Give --out DIR, or --run_id NAME.")
    if "gold" in predictions and len(predictions) > 1:
        raise repairgym.InputError(
            "`gold` cannot join other predictions. Give it alone, or ./gold for a file."
        )
    # `evaluate` takes the shard itself, so that its report knows of the other shards' tasks.
    shard, selected = options.parse_shard(choice.shard), replace(choice, shard=None).load(tasks)
    with display.resumable(), display.outcomes("Grading", "predictions") as (show, say):
        report = repairgym.evaluate(
            selected,
            predictions[0] if len(predictions) == 1 else predictions,
            out=out,
            rules=rules,  # type: ignore[arg-type]  # Checked there.
            full_suite=full_suite,
            timeout=timeout,
            shard=shard,
            backend=backend,
            workers=workers,
            executor=executor,
            run_id=run_id,
            report_dir=report_dir,
            on_result=lambda graded: say(_summary(graded)),
            on_progress=show,
        )
    _finish(report, folder, every_task_selected=not (choice.ids or choice.limit))


def merge(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="The --out folder of each shard.")],
    out: Annotated[Path, typer.Option(help="The folder for the joined results.")],
) -> None:
    """Join the results of an evaluation's shards into one report."""
    _finish(repairgym.merge_reports(folders, out=out), out, every_task_selected=True)


def _summary(graded: "Graded") -> str:
    reason = graded.reason.partition("\n")[0][:300]
    return f"{display.sample_name(graded.instance_id, graded.sample)}: {graded.outcome}. {reason}".strip()


def _finish(report: dict[str, Any], folder: Path, every_task_selected: bool) -> NoReturn:
    kinds = ("total", "submitted", "resolved", "unresolved", "empty_patch", "error")
    rows = [
        [repo, *(row[kind] for kind in kinds), display.rate(row["resolve_rate"])]
        for repo, row in report["by_repository"].items()
    ]
    rows.append(
        ["all", *(report[f"{kind}_instances"] for kind in kinds), display.rate(report["resolve_rate"])]
    )
    display.table(("repository", *kinds, "resolved of graded (95% interval)"), rows)
    if parts := report["security"]:
        display.table(
            ("security tasks", "pass the functional tests", "pass the security tests", "resolved"),
            [
                [
                    parts["resolve_rate"]["tasks"],
                    *(display.rate(parts[f"{kind}_rate"]) for kind in ("functional", "security", "resolve")),
                ]
            ],
        )
    if (most := len(rates := report["pass_at_k"])) > 1:
        shown = [str(k) for k in sorted({1, 2, 5, 10, 50, 100, most}) if k <= most]
        display.table(
            ("k", "tasks", "pass@k (95% interval)"),
            [[k, rates[k]["tasks"], display.rate(rates[k])] for k in shown],
        )
        display.say("The table by repository counts each task's first sample.")
    if bounds := report["resolve_rate_of_all"]:
        rest = (
            f", and up to {bounds['at_most']:.1%} once all have a verdict"
            if len(set(bounds.values())) > 1
            else ""
        )
        resolved, total = report["resolved_instances"], report["total_instances"]
        display.say(
            f"Resolved under the {report['rules']} rules: {resolved} of all {total} tasks, "
            f"or {bounds['at_least']:.1%}{rest}."
        )
        if missing := total - report["submitted_instances"]:
            display.say(f"Tasks with no prediction, which count as failed there: {missing}.")
    if parts := [f"{n} {x}" for x in ("patch_failed", "timeout") if (n := report["outcomes"].get(x))]:
        display.say(f"Predictions that count as unresolved: {', '.join(parts)}.")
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
            display.say(f"{note}: {len(report[key])} (`{key}`).", "yellow")
    if others := report["other_shard_instances"]:
        display.say(f"Tasks of other shards: {others}. Share this --out with them, or use `repairgym merge`.")
    display.say(f"The {'partial ' if report['partial'] else ''}report is in {folder / 'report.json'}.")
    strict_failed = any(row["strict"] == "error" for row in report["rule_differences"])
    raise typer.Exit(1 if report["errors"] or strict_failed else 0)

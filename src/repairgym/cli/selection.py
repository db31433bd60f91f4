"""`repairgym select`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import repairgym
from repairgym.cli import display, options

_VERIFIERS = (
    "regression[:SECONDS], vote, reproduction:POLICY, distinguish:POLICY, judge:POLICY, value:DIR or "
    "python:module:object. Repeat it for an order of your own, in place of --method."
)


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
    config: options.Config = None,
    backend: options.ConfiguredBackend = None,
    workers: options.Workers = None,
    *,
    choice: options.BuildChoice,
) -> None:
    """Choose one patch a task out of many, without the hidden tests."""
    from repairgym.agents.selection.select import report_file

    selected = choice.load(tasks)
    with display.resumable(), display.progress("Selecting", len(selected)) as advance:
        report = repairgym.select(
            selected,
            predictions,
            out=out,
            method=method,
            policy=policy,
            judge=judge,
            verifiers=verifiers or None,
            config=config,
            on_result=lambda chosen: advance(f"{chosen.instance_id}: {_summary(chosen.details)}"),
            seed=seed,
            base_url=base_url,
            backend=backend,
            workers=workers,
        )
    totals = report["verifiers"]
    columns = ("scores", "abstentions", "failed_tasks", "prompt_tokens", "sampled_tokens")
    headers = ("verifier", *(column.replace("_", " ") for column in columns))
    display.table(headers, [(name, *(total[x] for x in columns)) for name, total in totals.items()])
    if rates := report["rates"]:
        display.table(
            ("resolved by", "rate"), [(x, _shown(rates[x])) for x in ("chosen", "random", "oracle")]
        )
        rows = [(k, _shown(best), _shown(rates["pass_at_k"][k])) for k, best in rates["best_at_k"].items()]
        display.table(("k", "best@k", "pass@k"), rows)
    if report["missing_ids"]:
        display.say(f"Tasks with no candidate: {len(report['missing_ids'])}.", "yellow")
    if failed := report["error_ids"] or any(total["failed_tasks"] for total in totals.values()):
        display.say("Some tasks or verifiers failed. The same command tries those again.", "yellow")
    display.say(f"The chosen patches are in {out}, and every score is in {report_file(out)}.")
    raise typer.Exit(1 if failed else 0)


def _summary(entry: dict[str, Any]) -> str:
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
    return f"{display.rate(rate)} of {rate['tasks']}"

"""Defines the commands for runs: `rollout`, `replay`, `export`, `view` and `train`."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import repairgym
from repairgym.cli import options
from repairgym.cli.evaluation import Audit, Pairing

if TYPE_CHECKING:
    from repairgym.agents.replay import Replay
    from repairgym.datasets.trees import SearchTotals
    from repairgym.rl.metrics import StepMetrics


_POLICIES = (
    "reference, demonstration, hf:MODEL, vllm:MODEL, openai:MODEL or python:module:object. "
    "Put agentless: or s-star: before one to run that pipeline on it."
)


@dataclass(frozen=True, kw_only=True)
class _SamplingSettings(options.Configured):
    temperature: Annotated[float | None, typer.Option(help="By default 1.")] = None
    max_new_tokens: Annotated[int | None, typer.Option(help="The most tokens in one reply.")] = None
    max_context: Annotated[int | None, typer.Option(help="The most tokens that the model reads.")] = None
    max_steps: Annotated[int | None, typer.Option(help="The most actions in an episode.")] = None
    seed: Annotated[int | None, typer.Option(help="By default 0.")] = None
    harness: Annotated[
        str | None,
        typer.Option(
            help="An outside agent: codex, mini-swe-agent, openhands or a TOML file.", metavar="NAME|FILE"
        ),
    ] = None
    tool_calls: Annotated[
        str | None, typer.Option(help="native, the default where the model has it, or text.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class _RolloutSettings(_SamplingSettings):
    base_url: options.BaseUrl = None
    samples: Annotated[int | None, typer.Option(help="Episodes for each task.")] = None
    toolset: Annotated[
        str | None, typer.Option(help="default, default+trace, persistent, bash or r2e-gym.")
    ] = None
    search: Annotated[str | None, typer.Option(help="best-of-n, beam, mcts or python:module:object.")] = None
    verifier: Annotated[
        str | None, typer.Option(help="What guides the search. By default, regression.", metavar="SPEC")
    ] = None
    search_budget: Annotated[
        int | None, typer.Option(help="The most replies that one search asks of the policy.")
    ] = None
    search_width: Annotated[int | None, typer.Option(help="Replies that a search samples at once.")] = None
    full_suite: options.FullSuite = None


def rollout(
    tasks: options.Tasks,
    policy: Annotated[str, typer.Option(help=_POLICIES, metavar="SPEC")],
    out: options.OutFolder,
    overwrite: options.Overwrite = False,
    *,
    settings: _RolloutSettings,
    choice: options.BuildChoice,
) -> None:
    """Play episodes with a policy, and store their trajectories."""
    from repairgym.datasets.trees import SearchTotals
    from repairgym.trajectory import truncation_warning

    selected = choice.load(tasks)
    with options.resumable():
        run = play_with_progress(selected, policy, out=out, overwrite=overwrite, **vars(settings))
    outcomes, rewards, searches = Counter[str](), [], SearchTotals()
    tampering = truncated = 0
    for episode in run:
        tampering += bool(episode.tampering)
        truncated += episode.truncated
        searches.add(episode)
        outcomes[episode.outcome] += 1
        rewards += [] if episode.reward is None else [episode.reward]
    mean = f"{sum(rewards) / len(rewards):.3f}" if rewards else "none"
    options.table(["episodes", *outcomes, "mean reward"], [[len(run), *outcomes.values(), mean]])
    if tampering:
        options.say(f"Passes that were not believed: {tampering} (`tampering`).", "yellow")
    if warning := truncation_warning(truncated, len(rewards)):
        options.say(warning, "yellow")
    if searches.searches:
        _show_searches(searches)
    if searches.verifier_failed:
        options.say(
            "Those episodes are graded and kept. Mend the verifier, and give another --out.", "yellow"
        )
    if outcomes["error"]:
        options.say("Errors have no reward, and the same command plays them again.", "yellow")
    options.say(f"The run is in {out}. `repairgym view` shows it, and `repairgym export` makes a data set.")
    raise typer.Exit(1 if outcomes["error"] or searches.verifier_failed else 0)


def _show_searches(totals: "SearchTotals") -> None:
    columns = {
        "searches": totals.searches,
        "choice resolved": totals.resolved,
        "any path resolved": totals.any_resolved,
        "replies": totals.replies,
        "tokens read": totals.prompt_tokens,
        "tokens sampled": totals.sampled_tokens,
        "verifier's tokens": totals.verifier_tokens,
    }
    options.table(list(columns), [list(columns.values())])
    for warning in totals.warnings():
        options.say(warning, "yellow")


def play_with_progress(tasks: "Sequence[repairgym.Task]", policy: Any, **settings: Any) -> "repairgym.Run":
    has_tests = not all(task.similarity_only for task in tasks)
    with options.outcomes("Playing", "episodes", has_tests) as (show, say):

        def report(episode: "repairgym.Trajectory") -> None:
            detail = episode.error if episode.reward is None else f"reward {episode.reward:.3f}"
            say(f"{_name(episode)}: {episode.outcome}, {detail}")

        return repairgym.rollout(tasks, policy, on_result=report, on_progress=show, **settings)


def replay(
    run: options.Run,
    ids: options.Ids = None,
    sample: Annotated[int | None, typer.Option(help="Only this sample of each task, from 0.")] = None,
    *,
    machine: options.Machine,
) -> None:
    """Run episodes' actions again, and say whether patch and reward match."""
    with options.progress("Replaying", None) as advance:
        found = repairgym.replay(
            run,
            ids=options.task_ids(ids),
            sample=sample,
            on_result=lambda each: advance(f"{_name(each)}: {_comparison(each)}"),
            **vars(machine),
        )
    matching, errors = sum(each.matches for each in found), sum(bool(each.error) for each in found)
    counts = [len(found), matching, len(found) - matching - errors, errors]
    options.table(("episodes", "match", "differ", "error"), [counts])
    raise typer.Exit(0 if matching == len(found) else 1)


def _name(episode: "repairgym.Trajectory | Replay") -> str:
    return options.sample_name(episode.instance_id, episode.sample)


def _comparison(found: "Replay") -> str:
    if found.error:
        return f"error. {found.error}"
    if found.matches:
        return "patch and reward match."
    patch = "the patch matches" if found.patch_matches else "the patch differs"
    reward = (
        "the reward matches" if found.reward_matches else f"it is now {found.outcome}, {found.reward:.3f}"
    )
    if found.first_difference is None:
        return f"{patch}; {reward}."
    place = f"at turn {found.first_difference}" if found.first_difference else "in the prompt"
    return f"{patch}; {reward}. The transcripts first differ {place}."


@dataclass(frozen=True, kw_only=True)
class _Filters:
    """The flags that decide which episodes an export holds, and how they are paired and split."""

    exclude: Annotated[
        list[str] | None,
        typer.Option(help="Drop what overlaps this benchmark. May be repeated.", metavar="TASKS"),
    ] = None
    drop_flags: Annotated[
        list[str] | None,
        typer.Option(help=f"Drop tasks with these audit flags, or with `any`. {options.COMMAS}"),
    ] = None
    min_mutants_caught: Annotated[
        float | None, typer.Option(help="Drop tasks whose tests catch a lower share of wrong fixes.")
    ] = None
    audit: Audit = None
    tampering: Annotated[
        str | None, typer.Option(help="drop the passes that were not believed, or take them only.")
    ] = None
    outcomes: Annotated[
        list[str] | None, typer.Option(help=f"Only these, such as resolved. {options.COMMAS}")
    ] = None
    min_reward: Annotated[float | None, typer.Option(help="Drop lower rewards.")] = None
    max_reward: Annotated[float | None, typer.Option(help="Drop higher rewards.")] = None
    drop_truncated: Annotated[
        bool, typer.Option("--drop-truncated", help="Drop episodes that a limit ended.")
    ] = False
    max_steps: Annotated[int | None, typer.Option(help="Drop episodes with more steps.")] = None
    max_chars: Annotated[int | None, typer.Option(help="Drop episodes with more characters.")] = None
    max_context: Annotated[int | None, typer.Option(help="Drop episodes with a longer context.")] = None
    drop_duplicates: Annotated[
        bool, typer.Option("--drop-duplicates", help="Drop episodes that repeat an earlier one.")
    ] = False
    max_per_task: Annotated[int | None, typer.Option(help="Keep only this many of a task's best.")] = None
    min_margin: Annotated[float, typer.Option(help="The least gap in reward or value of a pair.")] = 0.5
    test_fraction: Annotated[
        float, typer.Option(help="Split into NAME-train and NAME-test, with this share of repositories.")
    ] = 0.0
    seed: Annotated[int, typer.Option(help="Decides the split.")] = 0
    tool_calls: Annotated[
        str | None, typer.Option(help="Convert the calls to the native or the text form.")
    ] = None


def export(
    run: options.Run,
    out: Annotated[Path, typer.Option(help="The .jsonl, .json or .parquet file to write.")],
    format: Annotated[
        str,
        typer.Option(
            help="messages, tokens, preference, step-values, step-preferences, predictions or atif."
        ),
    ] = "messages",
    all_paths: Annotated[
        bool, typer.Option("--all-paths", help="Take each finished path of a search, not only its choice.")
    ] = False,
    push: Annotated[
        str | None,
        typer.Option(help="Then upload it to this private data set on the hub.", metavar="OWNER/NAME"),
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Let anyone read what --push uploads.")] = False,
    overwrite: options.Overwrite = False,
    *,
    filters: _Filters,
) -> None:
    """Write a run as a data set, with a card that describes it."""
    given: dict[str, Any] = vars(filters) | {"push": push, "public": public}
    given |= {"outcomes": options.names(filters.outcomes), "drop_flags": options.names(filters.drop_flags)}
    report = repairgym.export(run, format=format, out=out, all_paths=all_paths, overwrite=overwrite, **given)
    options.say(str(report))


def view(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of rollout, train or eval.")],
    out: Annotated[Path | None, typer.Option(help="The page to write; by default DIR/report.html.")] = None,
    overwrite: options.Overwrite = False,
    against: Annotated[
        Path | None, typer.Option(help="A baseline to compare it with, as `compare` does.", metavar="A")
    ] = None,
    *,
    pairing: Pairing,
) -> None:
    """Write a run as one HTML page, which needs no server or network."""
    page = repairgym.view(run, out=out, overwrite=overwrite, against=against, **pairing.arguments())
    options.say(f"Wrote {options.megabytes(page.stat().st_size)}. Open it in a browser:")
    print(page.as_uri())


def train(
    data: Annotated[
        str,
        typer.Argument(
            metavar="DATA", help="Tasks for grpo; otherwise the folder of a run, or an export of it."
        ),
    ],
    model: Annotated[str, typer.Option(help="A model's name on the hub, or its folder.")],
    out: options.OutFolder,
    method: Annotated[
        str | None, typer.Option(help="grpo (the default), sft, judge, dpo, direct-advantage, oreo or ppm.")
    ] = None,
    preset: Annotated[
        str | None, typer.Option(help="deepswe, grpo, swe-rl, intellect-2, gspo or cispo.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(help="How many steps the folder should hold in the end.")
    ] = None,
    held_out: Annotated[
        str | None, typer.Option(help="Tasks to evaluate on during training.", metavar="TASKS")
    ] = None,
    base_url: Annotated[str | None, typer.Option(help="A vLLM server to sample from.", metavar="URL")] = None,
    full_suite: options.FullSuite = None,
    overwrite: options.Overwrite = False,
    *,
    settings: _SamplingSettings,
    choice: options.BuildChoice,
) -> None:
    """Train a model with reinforcement learning on tasks, or on recorded episodes."""
    from repairgym.rl.config import TrainConfig

    selected: Any = data
    if choice != options.BuildChoice():
        if (chosen := TrainConfig.load(settings.config, method=method).method) != "grpo":
            raise repairgym.InputError(
                "--split, --ids, --drop-flags, --min-mutants-caught, --limit, --shard, --rebuild and --repos "
                f"choose tasks, but `{chosen}` trains on episodes. Choose those with `repairgym export`."
            )
        selected = choice.load(data)
    with options.resumable():
        result = repairgym.train(
            selected,
            model=model,
            out=out,
            method=method,
            steps=steps,
            on_result=lambda row: options.say(_describe(row)),
            preset=preset,
            held_out=held_out,
            base_url=base_url,
            full_suite=full_suite,
            overwrite=overwrite,
            **vars(settings),
        )
    if os.environ.get("RANK", "0") == "0":
        if result.model != result.value_model:
            options.say(f"The model is in {result.model}.")
            if (adapter := result.model.resolve().with_name("adapter")).is_dir():
                options.say(f"That has the adapter merged in. The adapter alone is in {adapter}.")
        if result.value_model:
            options.say(f"The value model is in {result.value_model}.")
    raise typer.Exit(1 if any(row.errors or row.held_out.get("errors") for row in result.metrics) else 0)


def _describe(row: "StepMetrics") -> str:
    parts = []
    if row.tasks:
        parts.append(
            "{kept} of {rated} tasks fit, {too_easy} too easy, {too_hard} too hard".format_map(row.tasks)
        )
    elif row.step:
        parts.append(f"loss {row.loss:.3g}" if row.updated else "no update")
    if row.value_loss is not None:
        parts.append(f"value loss {row.value_loss:.3g}")
    if row.accuracy is not None:
        parts.append(f"{row.accuracy:.0%} of pairs in order")
    if row.reward is not None:
        parts.append(f"reward {row.reward:.3f}, {row.resolve_rate:.0%} resolved")
    if row.groups:
        parts.append(f"{row.flat_groups} of {row.groups} groups flat")
    if row.groups or row.errors:
        parts.append(f"{row.errors} errors")
    if row.tampering:
        parts.append(f"{row.tampering} tampered")
    if "resolve_rate" in row.held_out:
        parts.append(f"held out {row.held_out['resolve_rate']:.0%} resolved")
    if row.seconds:
        parts.append(f"{sum(row.seconds.values()):.1f} s")
    return f"{row.stage or ''} step {row.step}: {', '.join(parts)}".lstrip()

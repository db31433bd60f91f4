"""`repairgym rollout` and `repairgym replay`."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

import repairgym
from repairgym.cli import display, options

if TYPE_CHECKING:
    from repairgym.agents.replay import Replay
    from repairgym.datasets.trees import SearchTotals

_POLICIES = (
    "reference, hf:MODEL, vllm:MODEL, openai:MODEL or python:module:object. "
    "Put agentless: or s-star: before one to run that pipeline on it."
)


def rollout(
    tasks: options.Tasks,
    policy: Annotated[str, typer.Option(help=_POLICIES, metavar="SPEC")],
    out: options.OutFolder,
    base_url: options.BaseUrl = None,
    samples: Annotated[int | None, typer.Option(help="Episodes for each task.")] = None,
    toolset: Annotated[str | None, typer.Option(help="default, default+trace, bash or r2e-gym.")] = None,
    tool_calls: Annotated[
        str | None, typer.Option(help="How openai: calls tools: native, or text, which `train` needs.")
    ] = None,
    search: Annotated[
        str | None,
        typer.Option(help="best-of-n, beam, mcts or python:module:object."),
    ] = None,
    verifier: Annotated[
        str | None, typer.Option(help="What guides the search. By default, regression.", metavar="SPEC")
    ] = None,
    search_budget: Annotated[
        int | None, typer.Option(help="The most replies that one search asks of the policy.")
    ] = None,
    search_width: Annotated[int | None, typer.Option(help="Replies that a search samples at once.")] = None,
    full_suite: options.FullSuite = None,
    config: options.Config = None,
    backend: options.ConfiguredBackend = None,
    workers: options.Workers = None,
    executor: options.ConfiguredExecutor = None,
    *,
    choice: options.BuildChoice,
) -> None:
    """Play episodes with a policy, and store their trajectories."""
    from repairgym.datasets.trees import SearchTotals

    selected = choice.load(tasks)
    with display.resumable():
        run = play_with_progress(
            selected,
            policy,
            out=out,
            base_url=base_url,
            samples=samples,
            toolset=toolset,
            tool_calls=tool_calls,
            search=search,
            verifier=verifier,
            search_budget=search_budget,
            search_width=search_width,
            full_suite=full_suite,
            config=config,
            backend=backend,
            workers=workers,
            executor=executor,
        )
    outcomes, rewards, searches = Counter[str](), [], SearchTotals()
    tampering = 0
    for episode in run:
        tampering += bool(episode.tampering)
        searches.add(episode)
        outcomes[episode.outcome] += 1
        rewards += [] if episode.reward is None else [episode.reward]
    mean = f"{sum(rewards) / len(rewards):.3f}" if rewards else "none"
    display.table(["episodes", *outcomes, "mean reward"], [[len(run), *outcomes.values(), mean]])
    if tampering:
        display.say(f"Passes that were not believed: {tampering} (`tampering`).", "yellow")
    if searches.searches:
        _show_searches(searches)
    if searches.verifier_failed:
        display.say(
            "Those episodes are graded and kept. Mend the verifier, and give another --out.", "yellow"
        )
    if outcomes["error"]:
        display.say("Errors have no reward, and the same command plays them again.", "yellow")
    display.say(f"The run is in {out}. `repairgym view` shows it, and `repairgym export` makes a data set.")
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
    display.table(list(columns), [list(columns.values())])
    for warning in totals.warnings():
        display.say(warning, "yellow")


def play_with_progress(tasks: "Sequence[repairgym.Task]", policy: Any, **settings: Any) -> "repairgym.Run":
    has_tests = not all(task.similarity_only for task in tasks)
    with display.outcomes("Playing", "episodes", has_tests) as (show, say):

        def report(episode: "repairgym.Trajectory") -> None:
            detail = episode.error if episode.reward is None else f"reward {episode.reward:.3f}"
            say(f"{_name(episode)}: {episode.outcome}, {detail}")

        return repairgym.rollout(tasks, policy, on_result=report, on_progress=show, **settings)


def replay(
    run: options.Run,
    ids: options.Ids = None,
    sample: Annotated[int | None, typer.Option(help="Only this sample of each task, from 0.")] = None,
    backend: options.Backend = "auto",
    workers: options.Workers = None,
) -> None:
    """Run episodes' actions again, and say whether patch and reward match."""
    with display.progress("Replaying", None) as advance:
        found = repairgym.replay(
            run,
            ids=options.names(ids),
            sample=sample,
            backend=backend,
            workers=workers,
            on_result=lambda each: advance(f"{_name(each)}: {_comparison(each)}"),
        )
    matching, errors = sum(each.matches for each in found), sum(bool(each.error) for each in found)
    counts = [len(found), matching, len(found) - matching - errors, errors]
    display.table(("episodes", "match", "differ", "error"), [counts])
    raise typer.Exit(0 if matching == len(found) else 1)


def _name(episode: "repairgym.Trajectory | Replay") -> str:
    return display.sample_name(episode.instance_id, episode.sample)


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

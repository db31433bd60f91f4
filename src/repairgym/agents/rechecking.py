"""Challenges the passes of a resumed run that were graded under earlier rules."""

from pathlib import Path

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.play import summary_of_tests
from repairgym.datasets.runs import append_episode, passes_before
from repairgym.datasets.task_list import TaskList
from repairgym.harness.grading.grader import RULES_VERSION, grade


def recheck_passes(folder: Path, tasks: TaskList, config: EpisodeConfig) -> dict[tuple[str, int], str]:
    """Grade their patches again, and record the result. Gives the outcome of each, by task and sample."""
    options = config.env_arguments()
    options = {x: options[x] for x in ("backend", "reward", "limits", "cache", "full_suite") if x in options}
    outcomes = {}
    for episode in passes_before(folder, RULES_VERSION):
        task = tasks.by_id(episode.instance_id)
        verdict = grade(task, episode.patch, **options)
        update: dict[str, object] = {"rules_version": RULES_VERSION}
        if not verdict.resolved:
            names = ("outcome", "reward", "reward_terms", "reason", "tampering")
            update |= {name: getattr(verdict, name) for name in names} | summary_of_tests(verdict, task)
        append_episode(folder, episode.model_copy(update=update))
        outcomes[episode.instance_id, episode.sample] = verdict.outcome
    return outcomes

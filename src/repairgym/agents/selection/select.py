"""The call behind `repairgym select`."""

import json
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repairgym.agents.config import ConfigSource, EpisodeConfig
from repairgym.agents.selection.candidates import CandidateSource, paths_in, read_offers
from repairgym.agents.selection.choosing import rank_tasks
from repairgym.agents.selection.report import describe_task, describe_verifiers, measure
from repairgym.agents.specs import PolicySource
from repairgym.agents.verifiers.methods import stages_of
from repairgym.agents.verifiers.ranking import Ranking, Stage
from repairgym.agents.verifiers.specs import VerifierSource, load_verifier, loaded_asker
from repairgym.datasets.runs import EPISODES, MANIFEST, TASKS, Run
from repairgym.datasets.task_list import TaskList
from repairgym.datasets.tasks import TaskSource, load_tasks, write_rows
from repairgym.errors import InputError, RepairGymError
from repairgym.files import write_atomically
from repairgym.harness.prepare import require_tests
from repairgym.sandbox.backends import check_backend
from repairgym.store.journal import Journal, beside, journal_file
from repairgym.versions import FORMAT_VERSION

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    """What `on_result` gets for each task that has candidates."""

    instance_id: str
    details: dict[str, Any]
    """The task's entry in the report."""
    patch: str | None = None
    error: str | None = None


def select(
    tasks: TaskSource,
    predictions: CandidateSource,
    *,
    out: str | os.PathLike[str],
    method: str | None = None,
    policy: PolicySource | None = None,
    judge: VerifierSource | None = None,
    verifiers: Sequence[VerifierSource] | None = None,
    config: ConfigSource = None,
    on_result: Callable[[Choice], object] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Write one prediction a task to `out`, and give the report, which is also kept beside it.

    `predictions` is what `evaluate` takes, or folders of `rollout` or `evaluate`. `method` is `hybrid`,
    `agentless` or `s-star`, whose tests `policy` writes; `verifiers` gives an order of your own in its place.
    `config` and `settings` are as in `rollout`. The same call resumes.
    """
    loaded, path = EpisodeConfig.load(config, **settings), Path(out).expanduser()
    check_backend(loaded.backend or "auto")
    if loaded.executor != "local":
        raise InputError(f"`executor` is {loaded.executor!r}, but select runs on one machine. Use --shard.")
    selected = load_tasks(tasks)
    _refuse_to_overwrite(selected, predictions, path)
    offers, labels = read_offers(predictions)
    ids = []
    for task in selected:
        ids.append(task.instance_id)
        if task.similarity_only:
            require_tests(task)
    if not (offered := [name for name in ids if name in offers]):
        raise InputError(
            f"No candidate is for one of these tasks, whose ids look like {ids[0]!r}. "
            "Check that both files belong to the same set."
        )

    rankings: dict[str, Ranking] = {}
    entries: dict[str, dict[str, Any]] = {}
    with ExitStack() as stack:
        stages = _stages(method, policy, judge, verifiers, loaded, stack)
        journal = stack.enter_context(closing(Journal(journal_file(path))))
        ranked = rank_tasks(selected.only(offered), offers, stages, loaded, journal)
        for name, ended in stack.enter_context(closing(ranked)):
            if isinstance(ended, RepairGymError):
                choice = Choice(name, {"error": str(ended)}, error=str(ended))
            else:
                rankings[name], own = ended, offers[name]
                choice = Choice(name, describe_task(own, ended, labels[name]), own[ended.best].patch)
            entries[name] = choice.details
            if on_result:
                on_result(choice)

        chosen = {name: offers[name][rankings[name].best] for name in offered if name in rankings}
        models = {offer.model for name in offered for offer in offers[name]}
        model = (models.pop() if len(models) == 1 else "") or "selected"
        rows = (
            {"instance_id": x, "model_name_or_path": model, "model_patch": chosen[x].patch} for x in chosen
        )
        write_rows(rows, path)
        report = {
            "repairgym_format": FORMAT_VERSION,
            "verifier_order": [stage.verifier.name for stage in stages],
            "seed": loaded.seed,
            "verifiers": describe_verifiers((stage.verifier.name for stage in stages), rankings.values()),
            "rates": measure(rankings, labels),
            "error_ids": [name for name in offered if name not in rankings],
            "missing_ids": [name for name in ids if name not in offers],
            "unmatched_ids": sorted(offers.keys() - set(ids)),
            "tasks": {name: entries[name] for name in offered},
        }
        write_atomically(report_file(path), json.dumps(report, indent=1) + "\n")
    return report


def report_file(out: Path) -> Path:
    return beside(out, "report.json")


def _refuse_to_overwrite(tasks: TaskList, predictions: CandidateSource, out: Path) -> None:
    if os.path.isdir(out) or not out.name:
        raise InputError(f"{out}: this is a folder. Give --out the name of a file, such as chosen.jsonl.")
    if out.suffix.lower() in (".parquet", ".gz"):
        raise InputError(f"{out}: select writes JSON Lines. Give --out a name such as chosen.jsonl.")
    places = paths_in(predictions.path or () if isinstance(predictions, Run) else predictions)
    in_runs = [os.path.join(place, name) for place in places for name in (EPISODES, MANIFEST, TASKS)]
    for given in map(str, (*places, *in_runs, *([tasks.origin] if tasks.origin else []))):
        with suppress(OSError):
            if Path(given).expanduser().samefile(out):
                raise InputError(f"{out}: this is an input, and would be lost. Give --out another file.")


def _stages(
    method: str | None,
    policy: PolicySource | None,
    judge: VerifierSource | None,
    verifiers: Sequence[VerifierSource] | None,
    config: EpisodeConfig,
    stack: ExitStack,
) -> list[Stage]:
    if verifiers is not None:
        if method or policy or judge:
            raise InputError(
                "--verifiers takes the place of --method, --policy and --judge. Give one or the other."
            )
        sources = verifiers if isinstance(verifiers, list | tuple) else [verifiers]
        stages = [Stage(stack.enter_context(closing(load_verifier(x, config)))) for x in sources]  # type: ignore[arg-type]
        names = [stage.verifier.name for stage in stages]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"Two verifiers are named {twice[0]}. Give each once, or another `name`.")
        return stages
    stages_of(method or "hybrid", None)  # A wrong name is refused before any model loads.
    if method not in (None, "hybrid") and judge:
        raise InputError(f"The method {method} has no judge. Leave out --judge, or use hybrid.")
    if method and not (policy or judge):
        _log.warning("No model is given, so %s is only the regression tests and the vote.", method)
    asker = stack.enter_context(loaded_asker(policy, config)) if policy else None
    if method in (None, "hybrid") and policy and not judge:
        if not (isinstance(policy, str) and policy.startswith(("hf:", "vllm:", "openai:"))):
            raise InputError("This policy cannot be hybrid's judge. Give --judge, or another --method.")
        judge = f"judge:{policy}"
    judging = stack.enter_context(closing(load_verifier(judge, config))) if judge else None
    return stages_of(method or "hybrid", asker, judging)

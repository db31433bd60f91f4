"""Implements `select`, which chooses one patch for each task without the hidden tests.

Any verdicts on the candidates are kept apart as labels. They reach only the report, never the ranking.
"""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import BaseModel, ConfigDict, ValidationError

from repairgym.agents.config import OPERATIONAL, ConfigSource, EpisodeConfig
from repairgym.agents.specs import PolicySource
from repairgym.datasets.predictions import PredictionSource, load_predictions
from repairgym.datasets.runs import EPISODES, MANIFEST, TASKS, Run, load_run, read_manifest
from repairgym.datasets.tasks import TaskSource, load_tasks, write_rows
from repairgym.errors import InputError, RepairGymError
from repairgym.files import content_key, write_atomically
from repairgym.harness.evaluation.folder import Folder
from repairgym.harness.evaluation.report import CONFIDENCE, mean_difference, mean_rate, pass_at_k
from repairgym.harness.prepare import image_affinity_key, require_tests, task_key
from repairgym.harness.problem import problem_of, without_answers
from repairgym.images.published import is_image_cached
from repairgym.inference.verifiers.interface import Candidate
from repairgym.inference.verifiers.ranking import Ranking, Stage, rank
from repairgym.inference.verifiers.specs import VerifierSource, load_verifier, loaded_client, stages_of
from repairgym.runs.driver import Driver, LazyItems
from repairgym.runs.jobs import check_executor
from repairgym.runs.journal import Journal, beside, check_out_file, journal_file
from repairgym.sandbox.backends import check_backend
from repairgym.store.home import explaining_disk_errors
from repairgym.task import Task
from repairgym.trajectory import Message
from repairgym.versions import FORMAT_VERSION

_VERSION = 1
"""Part of each journal key. Raise it when the same candidates could be ranked differently."""

_log = logging.getLogger(__name__)

CandidateSource: TypeAlias = PredictionSource | Run
Labels: TypeAlias = Mapping[str, Sequence[bool | None]]
"""For each task, whether each of its candidates resolved it, or None where that is not known."""


@dataclass(frozen=True)
class CandidateRecord:
    """A candidate, and where it came from."""

    source: str
    sample: int
    model: str
    patch: str
    refused: str = ""
    """Why the patch was not kept."""
    read_messages: Callable[[], Sequence[Message]] = tuple
    """A run's conversations stay on disk until their task's turn."""

    def candidate(self) -> Candidate:
        return Candidate(self.patch, messages=self.read_messages())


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
    `config` and `settings`, such as `executor`, are as in `rollout`. The same call resumes.
    """
    loaded, path = EpisodeConfig.load(config, **settings), Path(out).expanduser()
    check_backend(loaded.backend or "auto")
    check_executor(loaded.executor)
    selected = load_tasks(tasks)
    check_out_file(path, [selected.origin, *_input_files(predictions)])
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
        stages = _Stages((method, policy, judge, verifiers, loaded), stack)
        journal = stack.enter_context(closing(Journal(journal_file(path))))
        ranked = rank_tasks(selected.only(offered), offers, stages, loaded, journal)
        for name, ended in stack.enter_context(closing(ranked)):
            if isinstance(ended, RepairGymError):
                choice = Choice(name, {"error": str(ended)}, error=str(ended))
            else:
                rankings[name], own = ended, offers[name]
                choice = Choice(name, _describe_task(own, ended, labels[name]), own[ended.best].patch)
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
        with explaining_disk_errors(report_file(path)):
            write_atomically(report_file(path), json.dumps(report, indent=1) + "\n")
    return report


def report_file(out: Path) -> Path:
    return beside(out, "report.json")


def _input_files(predictions: CandidateSource) -> list[str]:
    places = _paths_in(predictions.path or () if isinstance(predictions, Run) else predictions)
    return [*places, *(os.path.join(x, name) for x in places for name in (EPISODES, MANIFEST, TASKS))]


class _Stages(list[Stage]):
    """The stages that `_load_stages` gives. A copy sent to a Ray node loads its own verifiers there."""

    def __init__(self, sources: tuple[Any, ...], stack: ExitStack | None = None) -> None:
        self._sources, self._stack = sources, stack or ExitStack()
        super().__init__(_load_stages(*sources, stack=self._stack))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._sources,)


def _load_stages(
    method: str | None,
    policy: PolicySource | None,
    judge: VerifierSource | None,
    verifiers: Sequence[VerifierSource] | None,
    config: EpisodeConfig,
    *,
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
    asker = stack.enter_context(loaded_client(policy, config)) if policy else None
    if method in (None, "hybrid") and policy and not judge:
        if not (isinstance(policy, str) and policy.startswith(("hf:", "vllm:", "openai:"))):
            raise InputError("This policy cannot be hybrid's judge. Give --judge, or another --method.")
        judge = f"judge:{policy}"
    judging = stack.enter_context(closing(load_verifier(judge, config))) if judge else None
    return stages_of(method or "hybrid", asker, judging)


# Reading candidates.


_Found: TypeAlias = Iterator[tuple[str, CandidateRecord, str]]
"""The task's id, the candidate, and its outcome or an empty string."""


def read_offers(source: CandidateSource) -> tuple[dict[str, list[CandidateRecord]], Labels]:
    offers: dict[str, list[CandidateRecord]] = {}
    labels: dict[str, list[bool | None]] = {}
    for instance_id, offer, outcome in _found_in(source):
        offers.setdefault(instance_id, []).append(offer)
        is_graded = outcome not in ("", "error", "untested")
        labels.setdefault(instance_id, []).append(outcome == "resolved" if is_graded else None)
    return offers, labels


def _paths_in(source: CandidateSource) -> list[str]:
    places = source if isinstance(source, list | tuple) else [source]
    return [os.fspath(x) for x in places if isinstance(x, str | os.PathLike)]


def _found_in(source: CandidateSource) -> _Found:
    if isinstance(source, Run):
        yield from _in_run(source, str(source.path or "run"))
        return
    paths = _paths_in(source)
    if not paths or (isinstance(source, list | tuple) and len(paths) < len(source)):
        yield from _in_predictions(source, "predictions")
        return
    seen = set()
    for path in paths:
        # Counted twice, one attempt would pass for two that agree.
        if (real := Path(path).expanduser().resolve()) in seen:
            raise InputError(f"{path}: this is given twice. Give each source of candidates once.")
        seen.add(real)
        if not os.path.isdir(real):
            yield from _in_predictions(path, path)
        elif read_manifest(real):
            yield from _in_run(load_run(path), path)
        else:
            yield from _in_evaluation(Folder(real), path)


def _in_predictions(source: PredictionSource, name: str) -> _Found:
    for instance_id, predictions in load_predictions(source).items():
        for each in predictions:
            record = CandidateRecord(name, each.sample, each.model, each.patch or "", each.refused)
            yield instance_id, record, ""


def _in_run(run: Run, name: str) -> _Found:
    for index, episode in enumerate(run):
        if episode.patch or episode.outcome != "error":  # An episode that failed with no patch is left out.
            messages = partial(_messages, run, index)
            offer = CandidateRecord(
                name, episode.sample, episode.policy, episode.patch, read_messages=messages
            )
            yield episode.instance_id, offer, episode.outcome


def _messages(run: Run, index: int) -> Sequence[Message]:
    return run[index].messages


def _in_evaluation(folder: Folder, name: str) -> _Found:
    if (plan := folder.plan()) is None:
        raise InputError(
            f"{name}: this folder holds no candidates. "
            "Give a predictions file, or the --out folder of `repairgym rollout` or `repairgym eval`."
        )
    for instance_id, entry in plan.tasks.items():
        for sample in entry.samples:
            result = folder.results.get(sample.key)
            try:
                patch = (folder.results.folder(sample.key) / "patch.diff").read_bytes()
            except OSError:
                result = None
            if result is None:
                raise InputError(
                    f"{name}: sample {sample.number} of {instance_id} has no result. "
                    "Run the same `repairgym eval` again to finish the folder."
                )
            offer = CandidateRecord(name, sample.number, sample.model, patch.decode(errors="surrogateescape"))
            yield instance_id, offer, result.outcome


# Ranking each task's candidates.


class _Entry(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    key: str
    ranking: Ranking


@dataclass(frozen=True)
class _Job:
    key: str
    task: Task
    """The task without its answers."""
    candidates: list[Candidate]


def rank_tasks(
    tasks: Sequence[Task],
    offers: Mapping[str, Sequence[CandidateRecord]],
    stages: Sequence[Stage],
    config: EpisodeConfig,
    journal: Journal,
) -> Generator[tuple[str, Ranking | RepairGymError], None, None]:
    """Yield each task's id and ranking as they finish, starting with those that the journal has."""
    driver = Driver(config.workers, config.executor, config.backend or "auto")
    # Defaults are left out, so that a setting which a release adds changes no key.
    usual = EpisodeConfig().describe()
    settings = {x: y for x, y in config.describe().items() if x not in OPERATIONAL and y != usual.get(x)}
    method = [(x.verifier.name, x.shortlist, x.finalists_only) for x in stages]
    known, backend = dict(_rankings_in(journal)), driver.backend

    def load_job(index: int) -> _Job:
        task = without_answers(tasks[index])
        candidates = [offer.candidate() for offer in offers[task.instance_id]]
        attempts = [(x.patch, x.messages) for x in candidates]
        return _Job(content_key(_VERSION, task_key(task), attempts, method, settings), task, candidates)

    def rank_one(job: _Job) -> Ranking:
        ranking = rank(problem_of(job.task, backend, config.limits), job.candidates, stages, config.seed)
        # A verifier's exception may not survive the way back from a node, and the reasons hold its text.
        rounds = (replace(x, opinion=replace(x.opinion, error=None)) for x in ranking.rounds)
        return replace(ranking, rounds=tuple(rounds))

    def record(job: _Job, ended: Ranking | RepairGymError) -> None:
        # Where a verifier failed, the next run asks again.
        if isinstance(ended, Ranking) and not any(x.opinion.failed for x in ended.rounds):
            journal.add({"key": job.key, "ranking": asdict(ended)})

    finished = driver.run(
        rank_one,
        LazyItems(load_job, range(len(tasks))),
        recall=lambda job: known.get(job.key),
        record=record,
        needs_sandbox=lambda _: True,
        is_cached=lambda job: is_image_cached(job.task),
        affinity=lambda job: image_affinity_key(job.task),
    )
    with driver, closing(finished):
        for job, ended in finished:
            yield job.task.instance_id, ended


def _rankings_in(journal: Journal) -> Iterator[tuple[str, Ranking]]:
    for _, fields in journal.entries():
        with suppress(ValidationError):  # It is damaged, so its task is ranked again.
            entry = _Entry.model_validate(fields)
            yield entry.key, entry.ranking


# The report.


def _describe_task(
    offers: Sequence[CandidateRecord], ranking: Ranking, labels: Sequence[bool | None]
) -> dict[str, Any]:
    rows: list[dict[str, Any]] = [
        {
            "source": offer.source,
            "sample": offer.sample,
            "model": offer.model,
            "flaw": offer.refused or entrant.flaw,
            "scores": {},
            "abstentions": {},
            "resolved": label,
        }
        for offer, entrant, label in zip(offers, ranking.entrants, labels, strict=True)
    ]
    for name, asked, opinion in ranking.opinions:
        for index, score, reason in zip(asked, opinion.scores, opinion.reasons, strict=True):
            rows[index]["scores"][name] = score
            if score is None:
                rows[index]["abstentions"][name] = reason
    return {
        "chosen": ranking.best,
        "tied": ranking.tied,
        "failed_verifiers": [name for name, _, opinion in ranking.opinions if opinion.failed],
        "candidates": rows,
    }


def describe_verifiers(names: Iterable[str], rankings: Iterable[Ranking]) -> dict[str, dict[str, int]]:
    totals = {
        name: Counter(scores=0, abstentions=0, failed_tasks=0, prompt_tokens=0, sampled_tokens=0)
        for name in names
    }
    for ranking in rankings:
        for name, asked, opinion in ranking.opinions:
            totals[name].update(
                scores=len(asked) - opinion.abstentions,
                abstentions=opinion.abstentions,
                failed_tasks=int(opinion.failed),
                prompt_tokens=opinion.prompt_tokens,
                sampled_tokens=opinion.sampled_tokens,
            )
    return {name: dict(total) for name, total in totals.items()}


def measure(rankings: Mapping[str, Ranking], labels: Labels) -> dict[str, Any] | None:
    """Compute the resolve rates over the tasks whose candidates all have a verdict."""
    graded = [(x, list(map(bool, labels[name]))) for name, x in rankings.items() if None not in labels[name]]
    if not graded:
        return None

    def best_at(k: int, ranking: Ranking, resolved: list[bool]) -> float:
        return sum(chance for chance, good in zip(ranking.chances(k), resolved, strict=True) if good)

    tallies = [(len(resolved), sum(resolved)) for _, resolved in graded]
    most = max(count for count, _ in tallies)
    sizes = sorted({*(2**power for power in range(most.bit_length())), most})
    expected = [best_at(len(resolved), ranking, resolved) for ranking, resolved in graded]
    return {
        "confidence": CONFIDENCE,
        "chosen": mean_rate(float(resolved[ranking.best]) for ranking, resolved in graded),
        "expected": mean_rate(expected),
        "random": pass_at_k(tallies, 1),
        "oracle": mean_rate(float(good > 0) for _, good in tallies),
        "gain": mean_difference(x - good / count for x, (count, good) in zip(expected, tallies, strict=True)),
        "best_at_k": {str(k): mean_rate(best_at(k, x, y) for x, y in graded if len(y) >= k) for k in sizes},
        "pass_at_k": {str(k): pass_at_k(tallies, k) for k in sizes},
    }

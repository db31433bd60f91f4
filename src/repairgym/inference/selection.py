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
from repairgym.conversation import transcript
from repairgym.datasets.outputs import Output, added_up, name_from, other_job
from repairgym.datasets.predictions import PredictionSource, load_predictions
from repairgym.datasets.rows import read_rows
from repairgym.datasets.runs import Run, load_run, read_manifest, run_files
from repairgym.datasets.tasks import TaskSource, load_tasks, write_rows
from repairgym.errors import InputError, RepairGymError
from repairgym.files import content_key
from repairgym.harness.evaluation.folder import Folder
from repairgym.harness.evaluation.report import CONFIDENCE, mean_difference, mean_rate, pass_at_k
from repairgym.harness.prepare import image_affinity_key, require_tests, task_key
from repairgym.harness.problem import problem_of, without_answers
from repairgym.images.published import is_image_cached
from repairgym.inference.verifiers.interface import Candidate
from repairgym.inference.verifiers.ranking import Ranking, Stage, rank
from repairgym.inference.verifiers.specs import VerifierSource, load_verifier, loaded_client, stages_of
from repairgym.runs.driver import Driver, LazyItems, check_executor
from repairgym.runs.journal import Journal, beside, check_json_lines, claim_journal, journal_file
from repairgym.sandbox.backends import check_backend
from repairgym.task import Task
from repairgym.trajectory import Message
from repairgym.versions import FORMAT_VERSION, parse_stored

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
    overwrite: bool = False,
    on_result: Callable[[Choice], object] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Write one prediction a task to `out`, and give the report, which is also kept beside it.

    `predictions` is what `evaluate` takes, or folders of `rollout` or `evaluate`. `method` is `hybrid`,
    `agentless` or `s-star`, whose tests `policy` writes; `verifiers` gives an order of your own in its place.
    `config` and `settings`, such as `executor`, are as in `rollout`. The same call resumes, and
    shards of one source add up in one `out`.
    """
    loaded, path = EpisodeConfig.load(config, **settings), Path(out).expanduser()
    check_backend(loaded.backend or "auto")
    check_executor(loaded.executor)
    selected = load_tasks(tasks)
    check_json_lines(path)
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
        order = [stage.verifier.name for stage in stages]
        places = _paths_in(predictions.path or () if isinstance(predictions, Run) else predictions)
        output = Output(
            path,
            ("select", name_from(path, selected), order, loaded.seed),
            files=[path, report_file(path)],
            inputs=[selected, config, *(x for x in places if not os.path.isdir(x)), *run_files(places)],
            overwrite=overwrite,
            is_own=lambda: _is_selected(path, order, offers),
            parts=dict.fromkeys(ids, content_key([name_from(path, x) for x in places])[:16]),
        )
        if not places and output.has_earlier(path):
            _refuse_lost_choices(path, ids, offers)
        claim_journal(output, journal_file(path), "ranking")
        journal = stack.enter_context(closing(Journal(journal_file(path), output.locked)))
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
        rows = {
            x: {"instance_id": x, "model_name_or_path": model, "model_patch": chosen[x].patch} for x in chosen
        }
        with output.updating() as [partial_rows, partial_report]:
            earlier = _read_report(path) if output.has_earlier(report_file(path)) else {}
            names = added_up(selected, [*earlier.get("tasks", ()), *earlier.get("missing_ids", ())])
            others = {x: earlier["tasks"][x] for x in set(names) - set(ids) if x in earlier["tasks"]}
            if others and output.has_earlier(path):
                rows |= {x: row.fields for row in read_rows(path) if (x := row.text("instance_id")) in others}
            entries, rankings = entries | others, rankings | _rankings_of(others, journal)
            labels = {
                **labels,
                **{x: [y["resolved"] for y in others[x].get("candidates", ())] for x in others},
            }
            report = {
                "repairgym_format": FORMAT_VERSION,
                "verifier_order": order,
                "seed": loaded.seed,
                "verifiers": describe_verifiers(order, rankings.values()),
                "rates": measure(rankings, labels),
                "error_ids": [name for name in names if "error" in entries.get(name, ())],
                "missing_ids": [name for name in names if name not in entries],
                "unmatched_ids": sorted(offers.keys() - set(names)),
                "duplicate_predictions": offers.duplicates,
                "tasks": {name: entries[name] for name in names if name in entries},
            }
            write_rows((rows[name] for name in names if name in rows), partial_rows)
            partial_report.write_text(json.dumps(report, indent=1) + "\n", "ascii")
    return report


def report_file(out: Path) -> Path:
    return beside(out, "report.json")


def _read_report(out: Path) -> dict[str, Any]:
    return dict(parse_stored(report_file(out).read_bytes(), report_file(out)))


def _is_selected(out: Path, order: list[str], offers: Mapping[str, Sequence[CandidateRecord]]) -> bool:
    """Tell whether `out` and its report hold a choice among these candidates, by these verifiers."""
    try:
        report = _read_report(out)
        rows = [(x.text("instance_id"), x.get("model_patch")) for x in read_rows(out)] if out.exists() else []
        return bool(report["verifier_order"] == order) and all(
            offers[name][report["tasks"][name]["chosen"]].patch == patch for name, patch in rows
        )
    except (LookupError, TypeError):
        return False


def _refuse_lost_choices(
    out: Path, ids: Sequence[str], offers: Mapping[str, Sequence[CandidateRecord]]
) -> None:
    """Refuse to drop a chosen patch that is no longer a candidate, since patches in memory have no name."""
    wanted = set(ids)
    for row in read_rows(out):
        name, patch = row.text("instance_id"), row.get("model_patch")
        if name in wanted and all(offer.patch != patch for offer in offers.get(name, ())):
            raise other_job(out, f"other candidates for {name}")


def _rankings_of(entries: Mapping[str, Mapping[str, Any]], journal: Journal) -> dict[str, Ranking]:
    """Find the rankings behind other shards' entries in the report."""
    known = {_digest(ranking): ranking for _, ranking in _rankings_in(journal)} if entries else {}
    return {name: known[x["ranking"]] for name, x in entries.items() if x.get("ranking") in known}


def _digest(ranking: Ranking) -> str:
    """Hash a ranking so that it is the same after a way through the journal, which turns 1 into 1.0."""
    return content_key(json.loads(json.dumps(asdict(ranking), default=str), parse_int=float))[:16]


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


class Offers(dict[str, list[CandidateRecord]]):
    """Each task's candidates."""

    duplicates = 0
    """How many duplicate rows the predictions files had."""


def read_offers(source: CandidateSource) -> tuple[Offers, Labels]:
    offers = Offers()
    labels: dict[str, list[bool | None]] = {}
    for instance_id, offer, outcome in _found_in(source, offers):
        offers.setdefault(instance_id, []).append(offer)
        is_graded = outcome not in ("", "error", "untested")
        labels.setdefault(instance_id, []).append(outcome == "resolved" if is_graded else None)
    return offers, labels


def _paths_in(source: CandidateSource) -> list[str]:
    places = source if isinstance(source, list | tuple) else [source]
    return [os.fspath(x) for x in places if isinstance(x, str | os.PathLike)]


def _found_in(source: CandidateSource, offers: Offers) -> _Found:
    if isinstance(source, Run):
        yield from _in_run(source, str(source.path or "run"))
        return
    paths = _paths_in(source)
    if not paths or (isinstance(source, list | tuple) and len(paths) < len(source)):
        yield from _in_predictions(source, "predictions", offers)
        return
    seen = set()
    for path in paths:
        # Counted twice, one attempt would pass for two that agree.
        if (real := Path(path).expanduser().resolve()) in seen:
            raise InputError(f"{path}: this is given twice. Give each source of candidates once.")
        seen.add(real)
        if not os.path.isdir(real):
            yield from _in_predictions(path, path, offers)
        elif read_manifest(real):
            yield from _in_run(load_run(path), path)
        else:
            yield from _in_evaluation(Folder(real), path)


def _in_predictions(source: PredictionSource, name: str, offers: Offers) -> _Found:
    loaded = load_predictions(source)
    offers.duplicates += loaded.duplicates
    for instance_id, predictions in loaded.items():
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
    return transcript(run[index])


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
        if isinstance(ended, Ranking):
            # Where a verifier failed, no job has the entry's key, so the next run asks again.
            has_failed = any(x.opinion.failed for x in ended.rounds)
            journal.add({"key": "failed" if has_failed else job.key, "ranking": asdict(ended)})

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
        "ranking": _digest(ranking),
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

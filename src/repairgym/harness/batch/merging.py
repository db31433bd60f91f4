"""Joining the folders of shards into one."""

from collections.abc import Sequence
from dataclasses import asdict

from repairgym.errors import InputError
from repairgym.harness.batch.folder import Folder
from repairgym.harness.batch.plan import Entry, Plan
from repairgym.harness.batch.results import Result, copy_result


def merge(sources: Sequence[Folder], target: Folder) -> Plan:
    """Copies the results to `target`, and gives the plan that covers them. A conflict changes nothing."""
    plans = [(source, _plan_of(source)) for source in sources]
    merged = _merged_plan(plans)
    chosen: dict[str, tuple[Folder, Result]] = {}
    for source, plan in plans:
        for name, entry in plan.tasks.items():
            for key in {key for sample in entry.samples for key in sample.keys}:
                if (result := source.results.get(key)) is None:
                    continue
                if key not in chosen or chosen[key][1].outcome == "error":
                    chosen[key] = (source, result)
                elif result.outcome not in ("error", chosen[key][1].outcome):
                    raise InputError(
                        f"{name}: the same patch is {chosen[key][1].outcome} in {chosen[key][0].root} and "
                        f"{result.outcome} in {source.root}. Its tests may be flaky: check with "
                        "`repairgym validate`, and leave one folder out."
                    )
    target.create()
    with target.explaining_disk_errors():
        for key, (source, result) in chosen.items():
            with target.results.claim(key):
                if not (result.outcome == "error" and target.results.has_verdict(key)):
                    copy_result(source.results.folder(key), target.results.folder(key))
    return merged


def _plan_of(folder: Folder) -> Plan:
    if (plan := folder.plan()) is None:
        raise InputError(
            f"{folder.root}: there is no evaluation here. Give the --out folder of `repairgym eval`."
        )
    return plan


def _merged_plan(plans: Sequence[tuple[Folder, Plan]]) -> Plan:
    first, settings = plans[0][0], plans[0][1].settings
    found: dict[str, tuple[Folder, Entry]] = {}
    for source, plan in plans:
        for setting, value in asdict(plan.settings).items():
            if value != (other := asdict(settings)[setting]):
                raise InputError(
                    f"`{setting}` is {other} in {first.root} and {value} in {source.root}, so their results "
                    "cannot be mixed. Run one of them again with the other's options."
                )
        for name, entry in plan.tasks.items():
            _refuse_conflict(name, found.get(name), source, entry)
            if name not in found or entry.samples:
                found[name] = (source, entry)
    for source, plan in plans:
        for name, entry in plan.other_shards.items():
            _refuse_conflict(name, found.get(name), source, entry)
    tasks = {name: entry for name, (_, entry) in found.items()}
    absent = {name: x for _, plan in plans for name, x in plan.other_shards.items() if name not in tasks}
    unmatched = {name for _, plan in plans for name in plan.unmatched_ids} - tasks.keys() - absent.keys()
    return Plan(settings, tasks, absent, tuple(sorted(unmatched)))


def _refuse_conflict(name: str, known: tuple[Folder, Entry] | None, source: Folder, entry: Entry) -> None:
    """Having no prediction for a task contradicts nothing."""
    if known is None:
        return
    folder, other = known
    if other.task_key != entry.task_key:
        what = "the task's row differs"
    elif other.samples and entry.samples and other.samples != entry.samples:
        what = "the predictions differ"
    else:
        return
    raise InputError(
        f"{name}: {what} between {folder.root} and {source.root}. Run every shard on the same tasks and "
        "predictions; what has not changed is not graded again."
    )

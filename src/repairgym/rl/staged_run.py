"""A staged run: its stages in order, each in a folder of its own."""

import gc
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from repairgym.agents.config import RolloutConfig
from repairgym.agents.rollouts import rollout
from repairgym.datasets.runs import MANIFEST, Run, load_run, lock_folder, read_manifest, save_config
from repairgym.datasets.trees import SearchTotals
from repairgym.errors import InputError, RepairGymError
from repairgym.files import write_atomically
from repairgym.rl.config import TrainConfig
from repairgym.rl.engine.processes import Processes
from repairgym.rl.loop import OnResult, confirm_plan, run_plan
from repairgym.rl.metrics import METRICS, StepMetrics, TrainResult, read_metrics, summarize
from repairgym.rl.plan import make_plan, model_name
from repairgym.rl.sizing import context_length
from repairgym.rl.stages import Stage

logger = logging.getLogger(__name__)


def run_stages(stages: Sequence[Stage], out: Path, on_result: OnResult) -> TrainResult:
    processes = Processes()
    trained = [(stage, stage.config) for stage in stages if isinstance(stage.config, TrainConfig)]
    for stage, config in trained:
        for name in (stage.model, model_name(config.value_model or stage.model)):
            if out not in Path(name).parents:
                context_length(name, config)  # It refuses a wrong name.

    staged = _StagedRun(out, processes, on_result)
    with ExitStack() as stack:
        settled = 0
        if processes.is_main:
            stack.enter_context(lock_folder(out))
            settled = _open_folder(stages, out)
        settled = processes.broadcast(settled)
        for number, stage in enumerate(stages):
            if processes.is_main:
                logger.info("Stage %d of %d: %s", number + 1, len(stages), stage.name)
            run = staged.play if isinstance(stage.config, RolloutConfig) else staged.train
            run(stage, is_settled=number < settled)
            staged.history = processes.broadcast(staged.history)
            gc.collect()  # The next stage needs the memory.
        last, config = ([pair for pair in trained if pair[1].trains_policy] or trained)[-1]
        if processes.is_main:
            (out / "model").unlink(missing_ok=True)
            result = Path(last.name, "value" if config.method == "ppm" else "model")
            (out / "model").symlink_to(result, target_is_directory=True)
        processes.wait()
    values = [out / stage.name / "value" for stage, config in trained if config.trains_value_model]
    return TrainResult(out / "model", staged.history, values[-1] if values else None)


class _StagedRun:
    """A stage is settled once a later one has begun."""

    def __init__(self, out: Path, processes: Processes, on_result: OnResult) -> None:
        self._out, self._processes = out, processes
        self._on_result = on_result or (lambda _: None)
        self.history: list[StepMetrics] = []

    def play(self, stage: Stage, *, is_settled: bool) -> None:
        if not self._processes.is_main:
            return
        folder = self._out / stage.name
        # Trying a settled stage's errors again would change the data of the next.
        run = (
            load_run(folder)
            if is_settled
            else rollout(stage.data, stage.model, out=folder, config=stage.config)
        )
        searches = SearchTotals()
        row = StepMetrics(step=0, stage=stage.name, **_summary(run, searches))
        self.history = self._publish([row])
        if not is_settled:
            self._on_result(row)
        if row.errors == row.episodes:
            raise RepairGymError(f"Every episode of the stage {stage.name} failed. The first: {run[0].error}")
        if row.errors:
            logger.warning(
                "%d episodes ended in an error; `repairgym view %s` says why. Later stages go on without "
                "them. To play them again, move those stages' folders away and run the same command.",
                row.errors,
                folder,
            )
        for warning in searches.warnings():
            logger.warning("%s: %s", stage.name, warning)

    def train(self, stage: Stage, *, is_settled: bool) -> None:
        assert isinstance(stage.config, TrainConfig)
        folder = self._out / stage.name

        def rows() -> list[StepMetrics]:
            return [row.model_copy(update={"stage": stage.name}) for row in read_metrics(folder)]

        def report(row: StepMetrics) -> None:
            if row.stage:  # A critic's rows stay in its own folder.
                self._on_result(row.model_copy(update={"stage": f"{stage.name}/{row.stage}"}))
            else:
                self._on_result(self._publish(rows())[-1])

        plan = make_plan(stage.data, stage.model, stage.config)
        if not is_settled:
            run_plan(plan, folder, report)
        elif self._processes.is_main:
            confirm_plan(plan, folder, self._processes)
        if self._processes.is_main:
            self.history = self._publish(rows())

    def _publish(self, latest: Sequence[StepMetrics]) -> list[StepMetrics]:
        """The staged run's own file has the rows of all stages so far."""
        rows = [*self.history, *latest]
        write_atomically(self._out / METRICS, "".join(row.as_line() for row in rows))
        return rows


def _summary(run: Run, searches: SearchTotals) -> dict[str, Any]:
    """A run may not fit in memory with its conversations."""
    light, tokens = [], 0
    for episode in run:
        searches.add(episode)
        tokens += (episode.search or episode).sampled_tokens
        light.append(episode.model_copy(update={"messages": [], "turns": [], "tokens": [], "search": None}))
    return summarize(light) | {"sampled_tokens": tokens}


def _open_folder(stages: Sequence[Stage], out: Path) -> int:
    """Gives how many stages a later one has built on. Those may no longer be moved or lengthened."""
    has_begun = [(out / stage.name / MANIFEST).exists() for stage in stages]
    settled = max((at for at in range(len(stages)) if has_begun[at]), default=0)
    described: dict[str, Any] = {"stages": [stage.name for stage in stages]}
    may_change = ["stages"]
    for at, stage in enumerate(stages):
        own = {key: getattr(stage.config, key, None) for key in ("steps", "epochs", "samples")}
        own["after"] = [earlier.name for earlier in stages[:at]]
        described |= {f"{stage.name}.{key}": value for key, value in own.items()}
        is_open = at >= settled
        may_change += [f"{stage.name}.{key}" for key in own if is_open and (key != "after" or at > settled)]
    manifest = read_manifest(out)
    if manifest and manifest["kind"] == "train" and not manifest["config"].get("stages"):
        raise InputError(f"{out}: this folder holds a run without stages. Give another --out.")
    has_results = any((out / name).exists() for name in (MANIFEST, METRICS, "model"))
    save_config(out, "train", described, has_results=has_results, may_change=may_change)
    if not all(has_begun[:settled]):
        raise InputError(
            f"{out}: the stage {stages[has_begun.index(False)].name} is missing, but {stages[settled].name} "
            "has begun. Restore its folder, move the later stages' away, or give another --out."
        )
    return settled

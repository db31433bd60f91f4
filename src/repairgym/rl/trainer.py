"""Runs the loop that every method shares: resuming, held-out evaluation, metrics, checkpoints and stages."""

import gc
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

from repairgym.agents.chat import ChatEncoder
from repairgym.agents.config import RolloutConfig
from repairgym.agents.models import (
    are_of_text_model,
    auto_class,
    base_model_name,
    context_of,
    load_tokenizer,
    loading,
    refuse_value_model,
)
from repairgym.datasets.outputs import remove
from repairgym.datasets.runs import MANIFEST, Run, load_run, lock_folder, read_manifest, save_config
from repairgym.datasets.tasks import TaskList
from repairgym.datasets.trees import SearchTotals
from repairgym.errors import InputError, RepairGymError
from repairgym.files import write_atomically
from repairgym.rl.checkpoints import TrainerState, TrainingFolder
from repairgym.rl.collection import RolloutCollector, open_collector
from repairgym.rl.config import CPU_SIZES, MAY_CHANGE, ModelKind, SynthConfig, TrainConfig
from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.loading import ALL_LINEAR, is_default_target
from repairgym.rl.engine.memory import estimate_memory
from repairgym.rl.engine.parameters import saved_names
from repairgym.rl.engine.processes import Processes
from repairgym.rl.fitting import SynthStage
from repairgym.rl.grpo import grpo_steps
from repairgym.rl.metrics import METRICS, StepMetrics, StepResult, TrainResult, read_metrics, summarize, timed
from repairgym.rl.offline.dataset import OfflineDataset
from repairgym.rl.offline.methods import Learner, offline_steps, prepare, steps_per_epoch, with_advantages
from repairgym.rl.plan import Stage, TrainPlan, make_plan, model_name
from repairgym.rl.vllm_server import check_server, choose_sampler
from repairgym.rollouts import fingerprint_tasks, rollout
from repairgym.runs.threads import wait_for
from repairgym.trajectory import Trajectory, truncation_warning

OnResult = Callable[[StepMetrics], object] | None
_Config = TypeVar("_Config", bound=TrainConfig)

# By default, training goes on this many times as long as the last save took.
_WORK_PER_SAVE = 10

logger = logging.getLogger(__name__)


def run_plan(plan: TrainPlan, out: Path, on_result: OnResult, replaced: Sequence[Path] = ()) -> TrainResult:
    """Lock the folder, remove what is `replaced`, roll back to the checkpoint, load the models, and train."""
    processes = Processes()
    config = _fit_to_device(plan.config, processes)
    # This reads the models' configs, so a wrong name leaves no folder behind.
    max_context = _check_models(plan)
    folder = TrainingFolder(out, is_value_model=config.traits.result is ModelKind.VALUE)
    value = folder.value if config.trains_value_model else None
    with ExitStack() as stack:
        progress = TrainerState()
        if processes.is_main:
            stack.enter_context(lock_folder(out))
            stack.callback(folder.log.close)
            remove(replaced)
            if (read_manifest(out) or {}).get("config", {}).get("stages"):
                raise InputError(
                    f"{out}: this folder holds a staged run. Give its --config, or another --out."
                )
            folder.recover()
            folder.refuse_newer()
            has_results = folder.has_weights() if (out / MANIFEST).exists() else folder.holds_files()
            save_config(out, "train", plan.describe(config), has_results=has_results, may_change=MAY_CHANGE)
            progress = folder.roll_back()
        # A network folder may look different to each process, and all must take the same branch.
        progress, is_exported = processes.broadcast((progress, folder.has_exported(progress.step)))
        if config.steps and progress.step >= config.steps:
            if is_exported:
                return TrainResult(folder.model, progress.history, value)
            # Only the model is left to write, which needs no server.
            config = config.model_copy(update={"sampler": "transformers", "base_url": None})

        config = _with_saved_parts(_with_saved_targets(config, folder), plan.main_model, folder.checkpoint)
        config = choose_sampler(plan.model, config, max_context, processes)
        if processes.is_main:
            report_memory(plan.main_model, config, max_context, processes)
            if config.wandb_project:
                folder.log.report_to_wandb(
                    config.wandb_project,
                    {"model": plan.model, **config.model_copy(update={"held_out": None}).describe()},
                )
        try:
            if isinstance(plan.data, OfflineDataset) and plan.data.for_critic:
                plan = replace(plan, data=_train_critic(plan, plan.data, folder, progress, on_result))
                gc.collect()  # The policy needs the critic's memory.
            learners = _load_learners(plan, config, max_context, folder)
            collector = open_collector(learners[0].engine, plan.model, config, max_context, out)
            with closing(collector):
                Trainer(plan, config, learners, collector, folder, progress, on_result).fit()
        except torch.OutOfMemoryError as error:
            raise RepairGymError(
                "Training ran out of memory. Lower `micro_batch_tokens` or `max_context`, set `lora_rank`, "
                'or spread the model over more GPUs with `parallelism = "fsdp"`.'
            ) from error
    return TrainResult(folder.model, progress.history, value)


class Trainer:
    """Takes a method's steps. Every process keeps the same history, and only the main one writes."""

    def __init__(
        self,
        plan: TrainPlan,
        config: TrainConfig,
        learners: Sequence[Learner],
        collector: RolloutCollector,
        folder: TrainingFolder,
        progress: TrainerState,
        on_result: OnResult,
    ) -> None:
        self._plan, self._config, self._learners, self._collector = plan, config, learners, collector
        self._engine, self._value_model = learners[0].engine, learners[1].engine if learners[1:] else None
        self._folder, self._progress, self._on_result = folder, progress, on_result
        self._is_main = self._engine.processes.is_main
        self._next_save = 0.0
        self._seconds: dict[str, float] = {}

    def fit(self) -> None:
        config, progress = self._config, self._progress
        if progress.step:
            self._folder.restore(self._engine, self._value_model)
        steps, last = self._steps()
        if self._plan.held_out and not progress.history:
            self._report(self._record(0, {"loss": None, "held_out": self._evaluate(0)}))
        idle, has_warned = 0, False
        for step in steps:
            self._stop_if_all_failed(step)
            if self._plan.held_out and (step.number % config.held_out_every == 0 or step.number == last):
                step.measured["held_out"] = self._evaluate(step.number)
            row, progress.state = self._record(step.number, step.measured), step.state
            if (
                self._is_main
                and not has_warned
                and (warning := truncation_warning(row.truncated, row.episodes - row.errors))
            ):
                logger.warning("%s%s", warning, " They carry no loss." * config.mask_truncated)
                has_warned = True
            idle = 0 if row.updated else idle + 1
            is_stuck = idle == config.patience and row.step < last
            if row.step == last or is_stuck or self._is_time_to_save(row.step):
                self._save()
            self._report(row)
            if is_stuck:
                raise RepairGymError(
                    f"Stopped after step {row.step}. {_why_nothing_was_learned(progress.history[-idle:])}"
                )
        if not self._engine.processes.broadcast(self._folder.has_exported(progress.step)):
            self._folder.export(self._engine, progress.step, self._value_model)
        if self._is_main and not any(row.updated for row in progress.history):
            trained = [row for row in progress.history if row.step]
            logger.warning("The weights are unchanged. %s", _why_nothing_was_learned(trained))

    def _steps(self) -> tuple[Iterator[StepResult], int]:
        """Return the method's remaining steps, and the number of the last."""
        data, config, engine, first = self._plan.data, self._config, self._engine, self._progress.step + 1
        if isinstance(data, TaskList):
            assert config.steps
            steps, context = range(first, config.steps + 1), self._learners[0].max_length
            resumed, keep = self._progress.state, partial(self._keep_episodes, "rollouts", tasks=data)
            return grpo_steps(
                engine, self._collector, data, config, steps, resumed, context, keep
            ), config.steps
        groups, update = prepare(data, self._learners, config)
        last = config.steps or config.epochs * steps_per_epoch(len(groups), config)
        return offline_steps(groups, update, config, range(first, last + 1), engine.processes), last

    def _evaluate(self, step: int) -> dict[str, float]:
        """Play the held-out tasks. The seed never changes, so scores differ by the weights alone."""
        collector, tasks = self._collector, self._plan.held_out
        samples, temperature = self._config.held_out_samples, self._config.held_out_temperature
        with timed(self._seconds, "held_out"):
            collector.publish(step)
            future = collector.submit(
                lambda: collector.play(tasks, samples, temperature=temperature).episodes
            )
            episodes = collector.receive(partial(wait_for, future))
        self._keep_episodes("held-out", step, episodes, tasks)
        return _held_out_scores(episodes)

    def _record(self, step: int, measured: dict[str, Any]) -> StepMetrics:
        seconds, self._seconds = measured.get("seconds", {}) | self._seconds, {}
        row = StepMetrics(**measured | {"step": step, "seconds": seconds})
        self._progress.history.append(row)
        if self._is_main:
            self._folder.log.append(row)
        return row

    def _report(self, row: StepMetrics) -> None:
        if self._is_main and self._on_result:
            self._on_result(row)

    def _keep_episodes(self, kind: str, step: int, episodes: Sequence[Trajectory], tasks: TaskList) -> None:
        if self._is_main and self._config.save_episodes and episodes:
            tasks = tasks.only(dict.fromkeys(episode.instance_id for episode in episodes))
            settings = self._config.for_episodes().describe()
            if kind == "held-out":
                settings["temperature"] = self._config.held_out_temperature
            described = {"policy": episodes[0].policy, **settings, "tasks": fingerprint_tasks(tasks)}
            self._folder.save_episodes(kind, step, episodes, tasks, described)

    def _is_time_to_save(self, step: int) -> bool:
        # Until there is something to keep, the settings that caused the failures may still be corrected.
        if not any(row.updated or row.reward is not None for row in self._progress.history):
            return False
        if self._config.save_every:
            return step % self._config.save_every == 0
        return self._engine.processes.broadcast(time.monotonic() >= self._next_save)

    def _save(self) -> None:
        with timed(self._seconds, "checkpoint"):
            self._folder.save(self._engine, self._progress, self._value_model)
        self._next_save = time.monotonic() + _WORK_PER_SAVE * self._seconds["checkpoint"]

    def _stop_if_all_failed(self, step: StepResult) -> None:
        """Stop if every task failed. If only this step's tasks did, warn, since others may work."""
        tasks = self._plan.data
        if not isinstance(tasks, TaskList) or any(episode.reward is not None for episode in step.episodes):
            return
        message = f"Every episode of step {step.number} failed. The first: {step.episodes[0].error}"
        if len({episode.instance_id for episode in step.episodes}) == len(tasks):
            raise RepairGymError(message)
        logger.warning(message)


def _held_out_scores(episodes: Sequence[Trajectory]) -> dict[str, float]:
    summary = summarize(episodes)
    del summary["episode_seconds"]
    terms = {name: value for name, value in summary.pop("reward_terms").items() if name != "resolved"}
    return {name: value for name, value in (terms | summary).items() if value is not None}


def _why_nothing_was_learned(steps: Sequence[StepMetrics]) -> str:
    def total(name: str) -> int:
        return sum(getattr(row, name) for row in steps)

    resolved = sum(round((row.resolve_rate or 0) * (row.episodes - row.errors)) for row in steps)
    return (
        f"No update in {len(steps)} step(s): {total('flat_groups')} of {total('groups')} groups were flat; "
        f"of {total('episodes')} episodes, {resolved} were resolved, {total('truncated')} cut by a limit and "
        f"{total('errors')} failed. Use tasks that the model resolves only some of the time, start it with "
        "`--method sft`, or raise the limits. To try the trainer out, set `mask_truncated = false` and a "
        "`length_penalty`."
    )


def _fit_to_device(config: _Config, processes: Processes) -> _Config:
    """Replace the default sizes by `CPU_SIZES` where a CPU does the sampling."""
    sizes = {key: value for key, value in CPU_SIZES.items() if key not in config.model_fields_set}
    if processes.device.type != "cpu" or not config.traits.is_online or not sizes:
        return config
    if config.uses_vllm or config.executor != "local":
        return config  # The sampling is done elsewhere.
    if processes.is_main:
        listed = ", ".join(f"{key} = {value}" for key, value in sizes.items())
        logger.warning(
            "There is no GPU, so this run uses trial sizes: %s. Set them to override that.", listed
        )
    return config.load(config, **sizes)


def _context_length(model: str, config: TrainConfig) -> int:
    with loading(model):
        described = transformers.AutoConfig.from_pretrained(base_model_name(model))
    return context_of(described, config.max_context)


def report_memory(model: str, config: TrainConfig, max_length: int, processes: Processes) -> None:
    samples_here = config.plays and not config.uses_vllm and config.executor == "local"
    checks_here = config.traits.is_online and config.spot_check > 0
    versions = config.max_staleness + 1  # Each that samples has its own batch and cache.
    estimate = estimate_memory(
        model,
        config,
        max_length=max_length,
        processes=processes.count,
        device_type=processes.device.type,
        sampled_sequences=min(config.workers, versions * config.batch_size) if samples_here else 0,
        kept_cache=versions * config.kv_cache_mb << 20 if samples_here else 0,
        second_copy=checks_here or (samples_here and not config.samples_live),
        versions=versions,
        sequences_together=2 if config.traits.unit == "pair" else 1,
        value_model=config.traits.has_joint_value_model,
    )
    logger.info("Memory for each process, with episodes of %d tokens: %s.", max_length, estimate)
    if estimate.available and estimate.total > estimate.available:
        logger.warning(
            "That does not fit, unless episodes stay shorter. Lower `max_context` or `batch_size`, "
            'set `lora_rank`, or spread the model over more GPUs with `parallelism = "fsdp"`.'
        )


def _check_models(plan: TrainPlan) -> int:
    """Refuse a wrong model, or settings that its template lacks. Return the main model's context length."""
    if plan.config.traits.result is not ModelKind.VALUE:
        refuse_value_model(plan.model)
    if plan.config.trains_policy:
        _context_length(plan.model, plan.config)
        ChatEncoder(load_tokenizer(plan.model), plan.config)
    if plan.config.trains_value_model:
        _context_length(plan.value_model, plan.config)
    return _context_length(plan.main_model, plan.config)


def _with_saved_targets(config: TrainConfig, folder: TrainingFolder) -> TrainConfig:
    """Go on with the adapters that a checkpoint has. Earlier releases put them on every linear layer."""
    names = [*saved_names(folder.checkpoint), *saved_names(folder.checkpoint / folder.value.name)]
    if config.lora_rank and not config.lora_targets and not all(map(is_default_target, names)):
        return config.model_copy(update={"lora_targets": ALL_LINEAR})
    return config


def _with_saved_parts(config: TrainConfig, model: str, checkpoint: Path) -> TrainConfig:
    """Go on with the language model alone if the checkpoint has only that, as earlier releases saved it."""
    names = saved_names(checkpoint)
    if not names or auto_class(model) is auto_class(model, text_only=True):
        return config
    return config.model_copy(update={"text_only": are_of_text_model(names)})


def _load_learners(
    plan: TrainPlan, config: TrainConfig, max_context: int, folder: TrainingFolder
) -> list[Learner]:
    """Load the main model, and for OREO the value model beside it."""
    if config.traits.result is ModelKind.VALUE:
        return [Learner(Engine.load_value_model(plan.value_model, config, "logit"), max_context)]
    learners = [Learner(Engine.load(plan.model, config), max_context)]
    if config.traits.has_joint_value_model:
        own = _with_saved_parts(
            config.for_value_model(), plan.value_model, folder.checkpoint / folder.value.name
        )
        engine = Engine.load_value_model(plan.value_model, own, "reward")
        learners.append(Learner(engine, _context_length(plan.value_model, config)))
    return learners


def _train_critic(
    plan: TrainPlan,
    dataset: OfflineDataset,
    folder: TrainingFolder,
    progress: TrainerState,
    on_result: OnResult,
) -> OfflineDataset:
    """Train the critic, and return the data set with its advantages.

    The critic is a run of its own, so only one model is in memory at a time.
    """
    assert dataset.for_critic
    config = plan.config.for_value_model()
    if not progress.step:

        def report(row: StepMetrics) -> object:
            return on_result and on_result(row.model_copy(update={"stage": folder.critic.name}))

        run_plan(TrainPlan(plan.model, config, dataset.for_critic, TaskList()), folder.critic, report)
        gc.collect()
    trained = folder.critic / folder.value.name
    max_context = _context_length(str(trained), config)
    critic = Engine.load_value_model(str(trained), config, "logit")
    if critic.processes.is_main and not folder.value.exists():
        folder.value.symlink_to(trained.relative_to(folder.path), target_is_directory=True)
    return with_advantages(dataset, Learner(critic, max_context), config)


def _confirm_plan(plan: TrainPlan, out: Path, processes: Processes) -> None:
    """Refuse other settings than those of the finished run in `out`. This needs none of its weights."""
    described = plan.describe(_fit_to_device(plan.config, processes))
    save_config(out, "train", described, has_results=True, may_change=MAY_CHANGE)


def run_stages(
    stages: Sequence[Stage], out: Path, on_result: OnResult, replaced: Sequence[Path] = ()
) -> TrainResult:
    """Run the stages in order, each in a folder of its own, and link `model` to the result."""
    processes = Processes()
    with_engine = [(stage, stage.config) for stage in stages if isinstance(stage.config, TrainConfig)]
    trained = [(stage, config) for stage, config in with_engine if stage.trains]
    for stage, config in with_engine:
        check_server(config, processes.device.type)
        for name in (stage.model, model_name(config.value_model or stage.model)):
            if out not in Path(name).parents:
                _context_length(name, config)  # It refuses a wrong name.

    staged = _StagedRun(stages, out, processes, on_result)
    with ExitStack() as stack:
        settled = 0
        if processes.is_main:
            stack.enter_context(lock_folder(out))
            remove(replaced)
            settled = _open_folder(stages, out)
        settled = processes.broadcast(settled)
        for number, stage in enumerate(stages):
            if processes.is_main:
                logger.info("Stage %d of %d: %s", number + 1, len(stages), stage.name)
            is_rollout = isinstance(stage.config, RolloutConfig)
            run = staged.train if stage.trains else staged.play if is_rollout else staged.synth
            run(stage, is_settled=number < settled)
            staged.history = processes.broadcast(staged.history)
            gc.collect()  # The next stage needs the memory.
        last, config = ([pair for pair in trained if pair[1].trains_policy] or trained)[-1]
        if processes.is_main:
            (out / "model").unlink(missing_ok=True)
            result = Path(last.name, "value" if config.traits.result is ModelKind.VALUE else "model")
            (out / "model").symlink_to(result, target_is_directory=True)
        processes.wait()
    values = [out / stage.name / "value" for stage, config in trained if config.trains_value_model]
    return TrainResult(out / "model", staged.history, values[-1] if values else None)


class _StagedRun:
    """Runs stages and joins their metrics. A stage is settled, and fixed, once a later one has begun."""

    def __init__(self, stages: Sequence[Stage], out: Path, processes: Processes, on_result: OnResult) -> None:
        self._stages, self._out, self._processes = stages, out, processes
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

    def synth(self, stage: Stage, *, is_settled: bool) -> None:
        assert isinstance(stage.config, SynthConfig)
        processes = self._processes

        def start_collector(config: TrainConfig) -> RolloutCollector:
            max_context = _check_models(TrainPlan(stage.model, config, TaskList(), TaskList()))
            config = choose_sampler(stage.model, config, max_context, processes)
            engine = Engine.load(stage.model, config)
            return open_collector(engine, stage.model, config, max_context, self._out / stage.name)

        def report(_: StepMetrics) -> None:
            self._on_result(self._publish(self._rows(stage))[-1])

        if not is_settled:
            config = _fit_to_device(stage.config, processes)
            SynthStage(stage, config, self._stages, self._out, processes).run(start_collector, report)
        if processes.is_main:
            self.history = self._publish(self._rows(stage))

    def train(self, stage: Stage, *, is_settled: bool) -> None:
        assert isinstance(stage.config, TrainConfig)
        folder = self._out / stage.name

        def report(row: StepMetrics) -> None:
            if row.stage:  # A critic's rows stay in its own folder.
                self._on_result(row.model_copy(update={"stage": f"{stage.name}/{row.stage}"}))
            else:
                self._on_result(self._publish(self._rows(stage))[-1])

        plan = make_plan(stage.data, stage.model, stage.config)
        if not is_settled:
            run_plan(plan, folder, report)
        elif self._processes.is_main:
            _confirm_plan(plan, folder, self._processes)
        if self._processes.is_main:
            self.history = self._publish(self._rows(stage))

    def _rows(self, stage: Stage) -> list[StepMetrics]:
        return [row.model_copy(update={"stage": stage.name}) for row in read_metrics(self._out / stage.name)]

    def _publish(self, latest: Sequence[StepMetrics]) -> list[StepMetrics]:
        """Write the rows of all stages so far to the staged run's own file, and return them."""
        rows = [*self.history, *latest]
        write_atomically(self._out / METRICS, "".join(row.as_line() for row in rows))
        return rows


def _summary(run: Run, searches: SearchTotals) -> dict[str, Any]:
    """Summarize a run without holding its conversations, which may not fit in memory."""
    light, tokens = [], 0
    for episode in run:
        searches.add(episode)
        tokens += (episode.search or episode).sampled_tokens
        light.append(episode.model_copy(update={"messages": [], "turns": [], "tokens": [], "search": None}))
    return summarize(light) | {"sampled_tokens": tokens}


def _open_folder(stages: Sequence[Stage], out: Path) -> int:
    """Record the stages, and return how many are settled. Those may no longer be moved or lengthened."""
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

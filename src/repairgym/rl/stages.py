"""A recipe: stages that run in order, each in a folder of its own, from what the one before gave."""

import gc
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repairgym.agents.config import RolloutConfig
from repairgym.agents.loop import make_env
from repairgym.agents.rollouts import rollout
from repairgym.agents.specs import load_policy
from repairgym.datasets.runs import MANIFEST, lock_folder, read_manifest, save_config
from repairgym.datasets.tasks import load_tasks
from repairgym.errors import InputError
from repairgym.files import write_atomically
from repairgym.rl.config import TrainConfig
from repairgym.rl.held_out import refuse_overlap
from repairgym.rl.metrics import METRICS, StepMetrics, TrainResult
from repairgym.rl.plan import check_settings, make_plan, model_name

_NAME = re.compile(r"(?!model$)[A-Za-z0-9][A-Za-z0-9_-]{0,63}")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    name: str
    config: TrainConfig | RolloutConfig
    data: Any
    model: str
    """For a `rollout` stage, its policy."""


def plan_stages(data: Any, model: str | os.PathLike[str], config: TrainConfig, out: Path) -> list[Stage]:
    """Check every stage now, so that a mistake in the last is not found after days."""
    shared = {key: getattr(config, key) for key in config.model_fields_set - {"stages"}}
    # Tasks may be given as an iterator, and several stages read them.
    data = data if isinstance(data, str | os.PathLike) else load_tasks(data)
    stages: list[Stage] = []
    latest_model = model_name(model)
    for number, given in enumerate(config.stages, 1):
        own = dict(given)
        name = own.pop("name", f"stage-{number}")
        try:
            if not (isinstance(name, str) and _NAME.fullmatch(name)) or name in (x.name for x in stages):
                raise InputError("its name is its folder's. Give a new one, of letters, digits, - and _.")
            for key in ("data", "model", "policy"):
                if not isinstance(own.get(key, ""), str | os.PathLike | (Iterable if key == "data" else str)):
                    raise InputError(f"`{key}` is {own[key]!r}. Give text.")
            if own.get("method") == "rollout":
                stages.append(_rollout_stage(name, own, shared, own.pop("data", data), latest_model))
            else:
                played = [x for x in stages if isinstance(x.config, RolloutConfig)][-1:]
                start = model_name(own.pop("model", latest_model))
                stages.append(_training_stage(name, own, shared, data, start, played, out))
                latest_model = str(out / name / "model")
        except InputError as error:
            raise InputError(f"Stage {number} ({name}): {error}") from None
    if not any(isinstance(stage.config, TrainConfig) for stage in stages):
        raise InputError(
            "No stage trains. Add one whose `method` is sft or grpo, or use `repairgym rollout`."
        )
    return stages


def _rollout_stage(name: str, own: dict[str, Any], shared: Mapping[str, Any], data: Any, model: str) -> Stage:
    del own["method"]
    policy = str(own.pop("policy", f"hf:{model}"))
    recipe = TrainConfig.load(shared)
    # The recipe's server is for training: it holds no merged model, and is no other policy's address.
    inherited = recipe.for_episodes(base_url=None)
    config = RolloutConfig.load(
        inherited, **{"samples": 1 if policy == "reference" else recipe.group_size} | own
    )
    tasks = load_tasks(data)
    make_env(tasks[0], config).close()
    # A model, or the server that will hold it, may not exist before the earlier stages have run.
    if not policy.startswith(("hf:", "vllm:", "openai:")):
        load_policy(policy, tasks, config)
    refuse_overlap(check_settings(recipe.model_copy(update={"base_url": None})), tasks, tasks.ids)
    return Stage(name, config, tasks, policy)


def _training_stage(
    name: str,
    own: dict[str, Any],
    shared: Mapping[str, Any],
    tasks: Any,
    model: str,
    played: Sequence[Stage],
    out: Path,
) -> Stage:
    data = own.pop("data", None)
    config = TrainConfig.load({**shared, **own})
    if config.stages:
        raise InputError("stages cannot be nested. List them one after the other.")
    if config.method == "sft" and data is None:
        if not played:
            raise InputError('SFT needs episodes. Give it `data`, or put a `method = "rollout"` stage first.')
        refuse_overlap(check_settings(config), played[0].data, played[0].data.ids)
        return Stage(name, config, out / played[0].name, model)
    data = tasks if data is None else data
    make_plan(data, model, config)
    return Stage(name, config, data, model)


def run_stages(
    stages: Sequence[Stage], out: Path, on_step: Callable[[StepMetrics], object] | None
) -> TrainResult:
    from repairgym.rl.engine.processes import Processes
    from repairgym.rl.loop import confirm_plan, run_plan
    from repairgym.rl.sizing import context_length

    processes = Processes()
    for stage in stages:
        if isinstance(stage.config, TrainConfig) and out not in Path(stage.model).parents:
            context_length(stage.model, stage.config)  # It refuses a wrong name.
    history: list[StepMetrics] = []

    def publish(stage: Stage) -> list[StepMetrics]:
        """The recipe's own file has the rows of all stages so far."""
        lines = (out / stage.name / METRICS).read_text().splitlines()
        rows = [*history, *(_in_stage(StepMetrics.model_validate_json(line), stage) for line in lines)]
        write_atomically(out / METRICS, "".join(row.as_line() for row in rows))
        return rows

    with ExitStack() as stack:
        settled = 0
        if processes.is_main:
            stack.enter_context(lock_folder(out))
            settled = _open_folder(stages, out)
        settled = processes.broadcast(settled)
        for number, stage in enumerate(stages):
            if processes.is_main:
                logger.info("Stage %d of %d: %s", number + 1, len(stages), stage.name)
            if isinstance(stage.config, RolloutConfig):
                # Trying its errors again would change the data of a stage that has begun.
                if processes.is_main and number >= settled:
                    run = rollout(stage.data, stage.model, out=out / stage.name, config=stage.config)
                    logger.info("%d of %d episodes are resolved.", sum(x.resolved for x in run), len(run))
                    if errors := sum(x.reward is None for x in run):
                        logger.warning(
                            "%d ended in an error. `repairgym view %s` says why.", errors, run.path
                        )
            else:

                def report(row: StepMetrics, stage: Stage = stage) -> None:
                    latest = publish(stage)[-1]
                    if on_step:
                        on_step(latest)

                plan, model = make_plan(stage.data, stage.model, stage.config), Path(stage.name, "model")
                if number >= settled:
                    run_plan(plan, out / stage.name, report)
                elif processes.is_main:
                    confirm_plan(plan, out / stage.name, processes)
                history = processes.broadcast(publish(stage) if processes.is_main else history)
            processes.wait()
            gc.collect()  # The next stage needs the memory.
        if processes.is_main:
            (out / "model").unlink(missing_ok=True)
            (out / "model").symlink_to(model, target_is_directory=True)
        processes.wait()
    return TrainResult(out / "model", history)


def _in_stage(row: StepMetrics, stage: Stage) -> StepMetrics:
    return row.model_copy(update={"stage": stage.name})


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

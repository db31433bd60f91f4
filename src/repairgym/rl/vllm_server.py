"""Runs a training run's own vLLM server, and syncs the weights of that server or of the user's."""

import json
import logging
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from repairgym.agents.config import EpisodeConfig, hide_own_secrets, public_url
from repairgym.agents.model_server import Address, Client, Failure
from repairgym.agents.models import (
    MERGED,
    auto_class,
    base_model_name,
    copy_processor,
    read_model,
    without_progress_bars,
)
from repairgym.agents.vllm import ModelNotServed, VLLMPolicy
from repairgym.errors import InputError, RepairGymError, SetupError
from repairgym.files import content_key
from repairgym.rl.config import TrainConfig
from repairgym.rl.engine.memory import estimate_memory
from repairgym.rl.engine.processes import Processes
from repairgym.rl.weights import Weights
from repairgym.store.processes import start_subprocess

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM's `--max-lora-rank` takes."""
_VARIABLES = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_OF_THE_LAUNCHER = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")
"""With these variables, vLLM's workers would try to join the trainer's processes."""
_OVERHEAD = 3e9
"""The bytes that a process takes on a GPU beside its tensors: CUDA's context, kernels and graphs."""
_LOG_PREFIX = re.compile(r"^(\(\w+ pid=\d+\) )?(ERROR [\d-]+ [\d:]+ \[\S+\] )?")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception): ")
_WHAT_NEXT = 'Run again to resume, with other `vllm_options` or with `sampler = "transformers"`.'

logger = logging.getLogger(__name__)


def find_vllm() -> str | None:
    """Find the `vllm` program, beside this interpreter or on the `PATH`."""
    return shutil.which("vllm", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))


def check_server(config: TrainConfig, device_type: str) -> None:
    """Refuse settings that ask for a server of the run's own, where this machine cannot start it."""
    if not config.starts_vllm:
        return
    if not find_vllm():
        raise InputError(
            'These settings ask for vLLM, which is missing. Install it with: pip install "repairgym[vllm]"'
        )
    last = max(config.vllm_gpus, default=0)
    if device_type == "cuda" and last >= (count := torch.cuda.device_count()):
        raise InputError(f"`vllm_gpus` names GPU {last}, but torch sees {count}. Count from 0.")


def would_round_the_base(model: str, config: TrainConfig, device_type: str) -> bool:
    """Whether vLLM would round a merged adapter out of the frozen weights, which no sync replaces."""
    is_merged = Path(base_model_name(model), MERGED).exists()
    return is_merged and bool(config.lora_rank) and config.dtype_on(device_type) == "bfloat16"


@contextmanager
def rounded_copy(base: str, folder: Path) -> Iterator[str]:
    """Keep a merged model in `folder`, rounded to bfloat16 as the trainer rounds it."""
    try:
        with without_progress_bars():
            for part in read_model(base, "bfloat16"):
                part.save_pretrained(folder)
        copy_processor(base, folder)
        yield str(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def choose_sampler(model: str, config: TrainConfig, max_context: int, processes: Processes) -> TrainConfig:
    """Decide whether the run starts a vLLM server, and how much of a GPU that it shares the server takes."""
    check_server(config, processes.device.type)
    if config.base_url and config.plays and would_round_the_base(model, config, processes.device.type):
        raise InputError(
            f"An adapter is merged into {base_model_name(model)}, and the server at `base_url` would round "
            "much of it away. Start from that run's `adapter` folder, or leave out `base_url`."
        )
    is_possible = (
        processes.device.type == "cuda"
        and processes.count == 1
        and config.dtype_on("cuda") == "bfloat16"
        and config.executor == "local"
        and find_vllm()
        # vLLM loads a multimodal model whole, and ignores weights that are named as in its language model.
        and auto_class(model, text_only=config.text_only) is auto_class(base_model_name(model))
    )
    chosen = config.model_copy(update={"sampler": config.sampler or "vllm"}) if is_possible else config
    if not chosen.starts_vllm or processes.device.type != "cuda":
        return chosen
    own = processes.gather(processes.device.index or 0)
    gpus = chosen.vllm_gpus or (own[0],)
    options: dict[str, Any] = {}
    if set(gpus) & set(own):
        share, needed = _share_of_the_gpu(model, chosen, max_context, processes.count)
        options = {"gpu_memory_utilization": share, "enable_sleep_mode": not config.max_staleness}
        if share * len(gpus) < needed and "gpu_memory_utilization" not in config.vllm_options:
            cause = f"vLLM needs {needed:.0%} of a GPU's memory, and the trainer leaves {max(share, 0):.0%}."
            if config.starts_vllm:
                raise InputError(f"{cause} Give it other GPUs in `vllm_gpus`, or set `lora_rank`.")
            if processes.is_main:
                logger.warning("%s So transformers samples, which is slower. `vllm_gpus` avoids that.", cause)
            return config
    return chosen.model_copy(update={"vllm_gpus": gpus, "vllm_options": options | config.vllm_options})


def _share_of_the_gpu(model: str, config: TrainConfig, max_context: int, count: int) -> tuple[float, float]:
    """Estimate the share that the trainer leaves while vLLM is awake, and the least that vLLM needs."""
    estimate = partial(estimate_memory, model, config, max_length=max_context, device_type="cuda")
    trainer = estimate(
        processes=count,
        second_copy=config.spot_check > 0,
        versions=config.max_staleness + 1,
        value_model=config.traits.has_joint_value_model,
    )
    server = estimate(second_copy=True, sampled_sequences=1).parts
    assert trainer.available
    # Spot checks run the trainer's copy of the model while vLLM is awake.
    taken = trainer.total if config.max_staleness or config.spot_check else trainer.between_updates
    left = 0.95 - (taken + _OVERHEAD) / trainer.available
    needed = server["sampler's weights"] + server["sampler's cache"] + _OVERHEAD
    return round(left, 2), needed / trainer.available


def serving_options(config: TrainConfig, dtype: str, max_context: int) -> dict[str, Any]:
    """Choose the options of `vllm serve` that follow from the trainer's settings."""
    options = {
        "dtype": dtype,
        "max_model_len": max_context,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "language_model_only": True,
        "tensor_parallel_size": len(config.vllm_gpus) or 1,
    }
    if config.lora_rank:
        rank = min((x for x in _RANKS if x >= config.lora_rank), default=config.lora_rank)
        options |= {"enable_lora": True, "max_lora_rank": rank, "max_loras": config.max_staleness + 1}
    return options | config.vllm_options


class ManagedServer:
    """A vLLM server that ends with this process.

    The routes that put it to sleep and replace its weights take no key, so it listens on a Unix socket that
    only this user can reach.
    """

    def __init__(self, model: str, options: Mapping[str, Any], gpus: Sequence[int], log: Path) -> None:
        """Start the server, and wait until it answers. `gpus` are numbered as torch numbers them here."""
        program = find_vllm()
        assert program
        self._log, self._sleeps, self._is_asleep = log, bool(options.get("enable_sleep_mode")), False
        with ExitStack() as stack:
            self.socket = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="repairgym-")), "vllm")
            command = [program, "serve", model, "--uds", str(self.socket), *_flags(options)]
            logger.info("Starting vLLM. Its output goes to %s.", log)
            self._process = stack.enter_context(start_subprocess(command, _environment(gpus), log))
            config = EpisodeConfig(retry_timeout=0, request_timeout=3600)
            self._client = Client(
                "vLLM", Address("http://localhost", "VLLM_API_KEY", {}, self.socket), config
            )
            while not self._is_listening():
                self._raise_if_ended(seconds=0.2)
            self._stack = stack.pop_all()

    def sleep(self) -> None:
        """Free the GPU for the trainer, if they share it. No reply may be under way."""
        if self._sleeps and not self._is_asleep:
            self._post("sleep?level=1")
            self._is_asleep = True

    def wake(self) -> None:
        if self._is_asleep:
            self._post("wake_up")
            self._is_asleep = False

    def reload(self, folder: Path) -> None:
        """Replace every weight by those of the model in `folder`. No reply may be under way."""
        self._post("collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Report the server's end as the cause of a request that fails meanwhile."""
        try:
            yield
        except RepairGymError:
            self._raise_if_ended(seconds=2)
            raise

    def close(self) -> None:
        self._stack.close()

    def _post(self, route: str, **body: object) -> None:
        async def post() -> None:
            try:
                await self._client.probe(f"../{route}", body)
            except Failure as failure:
                raise SetupError(
                    f"vLLM failed on /{route} ({hide_own_secrets(failure.message)}). Its output is in "
                    f"{self._log}. {_WHAT_NEXT}"
                ) from None

        with self.watched():
            self._client.wait_for(post())

    def _is_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    def _raise_if_ended(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(seconds)
            cause = hide_own_secrets(_cause_in(self._log.read_text(errors="replace")))
            raise SetupError(
                f"vLLM ended with status {status} ({cause[:500]}). Its output is in {self._log}. {_WHAT_NEXT}"
            ) from None


def _cause_in(log: str) -> str:
    """Quote a log's first exception, as later ones are those of processes that waited, or else its end."""
    lines = [_LOG_PREFIX.sub("", line) for line in log.splitlines()]
    quoted = lines[-1:]
    if starts := [at for at, line in enumerate(lines) if _EXCEPTION.match(line)]:
        quoted = [lines[starts[0]], *takewhile(lambda line: line.startswith(" "), lines[starts[0] + 1 :])]
    return " ".join(" ".join(quoted).split()).rstrip(".")


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        else:
            yield f"--{name}"
            values = value if isinstance(value, list) else [value]
            yield from (x if isinstance(x, str) else json.dumps(x) for x in values)


def _environment(gpus: Sequence[int]) -> dict[str, str]:
    variables = {key: value for key, value in os.environ.items() if not key.startswith(_OF_THE_LAUNCHER)}
    if gpus:
        visible = variables.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else list(map(str, range(max(gpus) + 1)))
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(names[number] for number in gpus)
    return variables | _VARIABLES


class WeightSync:
    """Gives a vLLM server each version of the weights from `folder`, and checks that it answers with them.

    Several adapters can be in use at once. Whole weights replace each other, and need a `managed` server.
    """

    def __init__(
        self, folder: Path, model: str, tokenizer: Any, config: TrainConfig, managed: ManagedServer | None
    ) -> None:
        self._folder, self._model, self._tokenizer, self._managed = folder, model, tokenizer, managed
        self._is_lora, self._base = bool(config.lora_rank), base_model_name(model)
        if not managed:
            self._base = config.served_model or self._base
        self._server = "vLLM" if managed else public_url(config.base_url or "")
        try:
            self._client = self._connect(config.for_episodes())
        except ModelNotServed as error:
            raise SetupError(f"{error} Set `served_model` to its name for {model}.") from None
        # Unloading is worth no wait for a server that is gone.
        hasty = config.for_episodes(retry_timeout=0, temperature=1)
        self._unloader = self._client if managed else self._connect(hasty)
        self._version = -1
        self._last_change: tuple[Weights, list[dict[int, float]]] | None = None
        self.close()  # A run that was killed has left its adapters loaded.

    def policy(self, weights: Weights, config: EpisodeConfig) -> VLLMPolicy:
        if weights.version != self._version:
            self._sync(weights)
        policy = self._connect(
            config.model_copy(update={"extra_body": config.extra_body | self._salt(weights)})
        )
        policy.model, policy.version = self._name(weights), weights.version
        policy.name = weights.label(self._model)
        return policy

    def drop_before(self, version: int) -> None:
        """Unload and delete the earlier versions."""
        with suppress(RepairGymError):  # The server may be gone.
            for name in self._unloader.served_models() if self._is_lora else ():
                if name.startswith(_run_name(self._folder)) and int(name.rpartition("v")[2]) < version:
                    self._unloader.unload_adapter(name)
        for path in self._folder.glob("v*"):
            if int(path.name[1:]) < version:
                shutil.rmtree(path, ignore_errors=True)

    def close(self) -> None:
        if not self._managed:
            self.drop_before(sys.maxsize)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _connect(self, config: EpisodeConfig) -> VLLMPolicy:
        if not self._managed:
            return VLLMPolicy(self._base, config, self._tokenizer)
        # Nobody would start this server again, so a request does not wait long for it.
        own = {"base_url": "http://localhost", "retry_timeout": min(config.retry_timeout, 5)}
        return VLLMPolicy(self._base, config.model_copy(update=own), self._tokenizer, self._managed.socket)

    def _sync(self, weights: Weights) -> None:
        path, name = version_path(self._folder, weights.version), self._name(weights)
        if self._is_lora:
            self._client.load_adapter(name, path)
        else:
            assert self._managed
            self._managed.reload(path)
        self._client.model = name
        self._check(weights, self._client.likeliest_along(weights.probe.ids, **self._salt(weights)))
        self._version = weights.version

    def _salt(self, weights: Weights) -> dict[str, str]:
        """Keep versions apart in vLLM's prefix cache, which outlives the weights that filled it."""
        return {} if self._is_lora else {"cache_salt": weights.checksum}

    def _check(self, weights: Weights, likeliest: list[dict[int, float]]) -> None:
        probe = zip(weights.probe.ids[1:], weights.probe.logprobs[1:], likeliest, strict=True)
        # Of a token that the server does not list, we know only that it is less likely than those.
        scores = [listed.get(token, min(expected, *listed.values())) for token, expected, listed in probe]
        advice = (
            f"Check that it serves {self._model} in the trainer's `dtype`, that it can read {self._folder}, "
            "and that the address leads to one server only."
        )
        if self._managed:
            advice = 'Remove any `vllm_options` that change the model, or set `sampler = "transformers"`.'
        if not (gap := weights.gap(scores)) <= weights.tolerance:
            raise SetupError(
                f"{self._server} does not answer with version {weights.version} of the weights: its "
                f"log-probabilities differ from the trainer's by {gap:.2g} a token, and rounding explains "
                f"{weights.tolerance:g}. {advice}"
            )
        # Early updates are far smaller than the tolerance, but they never leave every digit as it was.
        if not self._last_change or likeliest != self._last_change[1]:
            self._last_change = weights, likeliest
        elif self._last_change[0].gap(weights.probe.logprobs[1:]) > weights.tolerance / 10:
            raise SetupError(
                f"{self._server} does not answer with version {weights.version} of the weights: its "
                f"log-probabilities are still those of version {self._last_change[0].version}. {advice}"
            )

    def _name(self, weights: Weights) -> str:
        """Name a version. An adapter's name keys vLLM's prefix cache, and a resumed run repeats a version."""
        adapter = f"{_run_name(self._folder)}-{weights.checksum[:8]}-v{weights.version:06d}"
        return adapter if self._is_lora else self._base


def version_path(folder: Path, version: int) -> Path:
    return folder / f"v{version:06d}"


def _run_name(folder: Path) -> str:
    """Tell a run's adapters from those of other runs, which may share the server."""
    return f"repairgym-{content_key(str(folder))[:8]}"

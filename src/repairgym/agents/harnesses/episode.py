"""Plays an episode in which an outside harness, and not our own loop, drives the policy."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.harness import Harness
from repairgym.agents.harnesses.calls import Calls
from repairgym.agents.harnesses.gateway import Gateway
from repairgym.agents.loop import TrajectoryBuilder, make_env, start_episode, trajectory_of, unwrap
from repairgym.agents.policy import Episode, Policy
from repairgym.envs.repair import RepairEnv
from repairgym.errors import SetupError
from repairgym.harness.prepare import retrying_after_damage
from repairgym.images.harness import PREFIX, with_harness
from repairgym.images.steps import StepFailed
from repairgym.runs.threads import EpisodeThread
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import Backend, CommandResult, Limits, Sandbox, SandboxCrashed
from repairgym.sandbox.relay import Relay, relay_of
from repairgym.store.layers import Image
from repairgym.task import Task
from repairgym.trajectory import Conversation, Trajectory, Turn

logger = logging.getLogger(__name__)

_PROMPT_FILE, _SCRIPT = f"{RUN_DIR}/prompt.md", f"{RUN_DIR}/harness.sh"
_OUTPUT_BYTES = 4000
_LONGEST_SECONDS = 7 * 86_400
"""The guest's own limit. The host ends the harness sooner, since it knows how long the policy waited."""
_warned_of: set[str] = set()


async def play_with_harness(
    task: Task,
    sample: int,
    policy: Policy,
    config: EpisodeConfig,
    on_turn: Callable[[Turn], object] | None = None,
) -> Trajectory:
    """Run the config's harness to its end, and grade its workspace. A failure of ours raises."""
    assert config.harness
    version, wrapped, started = policy.version, make_env(task, config), time.perf_counter()
    async with EpisodeThread(on_exit=wrapped.close) as thread:
        if not isinstance(env := unwrap(wrapped), RepairEnv):
            raise SetupError(f"{config.env} has no sandbox for a `harness` to run in. Leave `env` out.")
        first = (await start_episode(wrapped, task, sample, policy, config, thread)).episode
        start = Episode(first.instance_id, sample, first.seed)
        sandbox = await thread.run(
            env.lend_workspace, partial(_start_sandbox, config.harness, env.has_network)
        )
        reset_seconds, started = time.perf_counter() - started, time.perf_counter()
        result: CommandResult | SandboxCrashed
        async with EpisodeThread(on_exit=lambda: None) as policy_thread:
            calls = Calls(start, policy, config, env.max_steps, policy_thread, on_turn)
            async with Gateway(calls) as gateway:
                prompt = first.messages[-1]["content"]
                try:
                    result = await thread.run(
                        _run, config.harness, prompt, sandbox, gateway, calls.max_context
                    )
                except SandboxCrashed as error:
                    result = error
        if gateway.failure:
            raise gateway.failure
        seconds = time.perf_counter() - started
        if isinstance(result, SandboxCrashed):
            step = await thread.run(env.abandon, result)
        else:
            step = await thread.run(env.finish, _stop_reason(result, calls))
    recorded = list(calls.conversations())
    main, *further = [conversation for conversation, _ in recorded] or [Conversation()]
    start.messages, start.tools, start.tokens = main.messages, main.tools, [x for _, y in recorded for x in y]
    timings = {"reset": reset_seconds, "policy": calls.policy_seconds}
    timings |= {"env": max(0.0, seconds - calls.policy_seconds), "grading": env.grading_seconds}
    played = trajectory_of(
        TrajectoryBuilder(start, config, main.turns), task, policy, version, env, step, timings
    )
    has_failed = played.stop_reason == "harness_failed"
    update = {
        "further_conversations": further,
        "native_calls": policy.native_calls and any(x.tools for x in (main, *further)),
        "truncated": played.stop_reason not in ("submit", "crash", "harness_failed")
        or any(turn.cut_off for turn in (main, *further)[-1].turns[-1:]),
    }
    if has_failed and isinstance(result, CommandResult):
        ending = (
            f"met the {result.stopped_by} limit" if result.stopped_by else f"exited with {result.exit_code}"
        )
        update["harness_output"] = said = f"The harness {ending}:\n{result.output.strip()}"
        if not recorded and config.harness.command not in _warned_of:
            _warned_of.add(config.harness.command)
            logger.warning("%s\nIt had not called the model, so check its `command`.", said)
    return played.model_copy(update=update)


def _stop_reason(result: CommandResult, calls: Calls) -> str:
    if result.stopped_by == "time":
        return calls.spent_budget or "episode_timeout"
    if calls.is_context_full:
        return "context_full"
    return "harness_failed" if result.exit_code or result.stopped_by else "submit"


@retrying_after_damage
def _start_sandbox(
    harness: Harness, has_network: bool, backend: Backend, image: Image, limits: Limits
) -> Sandbox:
    """Start a sandbox whose relay leads nowhere yet. It can be opened later only if `has_network`."""
    try:
        image = with_harness(image, harness.packages, harness.date, backend)
    except StepFailed as error:  # Every episode would meet it.
        raise SetupError(str(error)) from error
    with ExitStack() as on_failure:
        on_failure.callback((sandbox := backend.start(image, limits, network=True)).close)
        relay = _relay(sandbox)
        if has_network:
            relay.narrow(())
        else:
            relay.confine()
        on_failure.pop_all()
    return sandbox


def _relay(sandbox: Sandbox) -> Relay:
    if not (relay := relay_of(sandbox)):
        raise SetupError(
            "This backend has no relay, so a harness cannot be confined to the gateway. "
            "Use native or docker, or wrap one of them."
        )
    return relay


def _run(
    harness: Harness, prompt: str, sandbox: Sandbox, gateway: Gateway, max_context: int
) -> CommandResult:
    relay = _relay(sandbox)
    env = harness.env | {
        "REPAIRGYM_PROMPT_FILE": _PROMPT_FILE,
        "REPAIRGYM_MAX_CONTEXT": str(max_context),
        "OPENAI_BASE_URL": f"{relay.address}/v1",
        "OPENAI_API_KEY": gateway.key,
        "ANTHROPIC_BASE_URL": relay.address,
        "ANTHROPIC_API_KEY": gateway.key,
    }
    sandbox.write(_PROMPT_FILE, prompt.encode(errors="replace"))
    sandbox.write(_SCRIPT, harness.command.encode(errors="replace"))
    relay.lead_to(gateway)
    try:
        # Last on the path, so that `python` and `pytest` stay the task's.
        command = f'PATH="$PATH:{PREFIX}/bin" exec bash {_SCRIPT}'
        return sandbox.run(command, timeout=_LONGEST_SECONDS, max_output=_OUTPUT_BYTES, env=env)
    finally:
        relay.lead_to(None)

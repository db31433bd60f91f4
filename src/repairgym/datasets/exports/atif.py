"""An episode in the Agent Trajectory Interchange Format, which Harbor reads. It refuses unknown keys."""

import importlib.metadata
from functools import cache
from typing import Any

from repairgym.datasets.exports.conversation import arguments_of, prompt_of
from repairgym.files import content_key
from repairgym.trajectory import Exchange, Trajectory


@cache
def own_version() -> str:
    return importlib.metadata.version("repairgym")


def atif_document(episode: Trajectory, facts: dict[str, Any]) -> dict[str, Any]:
    steps: list[dict[str, Any]] = [
        {"source": "system" if message["role"] == "system" else "user", "message": message["content"]}
        for message in prompt_of(episode)
    ]
    for exchange in episode.exchanges():
        steps.append(_agent_step(exchange, len(steps) + 1, episode.is_reference))
    totals = {"total_steps": len(steps)}
    if episode.sampled_tokens:
        totals["total_completion_tokens"] = episode.sampled_tokens
    if prompt_tokens := sum(turn.prompt_tokens for turn in episode.turns):
        totals["total_prompt_tokens"] = prompt_tokens
    origin = content_key(episode.policy, episode.policy_version, episode.patch, episode.timings)[:8]
    return {
        "schema_version": "ATIF-v1.8",
        "session_id": f"{episode.instance_id}-{episode.sample}-{origin}",
        "agent": {
            "name": "repairgym",
            "version": own_version(),
            "model_name": episode.policy,
            "tool_definitions": episode.tools,
        },
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps, 1)],
        "final_metrics": totals,
        "extra": {**facts, "reward_terms": episode.reward_terms, "patch": episode.patch},
    }


def _agent_step(exchange: Exchange, number: int, is_reference: bool) -> dict[str, Any]:
    reply, turn, observations = exchange
    native = [{"id": call.get("id"), **call["function"]} for call in reply.get("tool_calls") or ()]
    calls = [_call(call, f"call_{number}_{index}") for index, call in enumerate(native or turn.calls, 1)]
    ids = [call["tool_call_id"] for call in calls]
    results = []
    for message in observations:
        # The calls of a text action get one answer between them.
        source = message.get("tool_call_id", ids[0] if len(ids) == 1 and not native else None)
        results.append(
            {"content": message["content"]} | ({"source_call_id": source} if source in ids else {})
        )
    step: dict[str, Any] = {"source": "agent", "message": reply.get("content") or ""}
    if calls:
        step["tool_calls"] = calls
    if results:
        step["observation"] = {"results": results}
    if is_reference:
        return step | {"llm_call_count": 0}
    if reasoning := reply.get("reasoning_content") or reply.get("reasoning"):
        step["reasoning_content"] = reasoning
    if turn.prompt_tokens or turn.sampled_tokens:
        step["metrics"] = {"prompt_tokens": turn.prompt_tokens, "completion_tokens": turn.sampled_tokens}
    return step


def _call(call: dict[str, Any], spare_id: str) -> dict[str, Any]:
    arguments = arguments_of(call)
    named = {"tool_call_id": call.get("id") or spare_id, "function_name": call.get("name") or ""}
    if isinstance(arguments, dict):
        return named | {"arguments": arguments}
    return named | {"arguments": {}, "extra": {"malformed_arguments": arguments}}

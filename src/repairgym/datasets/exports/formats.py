"""Defines the rows of each export format, and the types of their columns."""

import importlib.metadata
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeAlias

from repairgym.conversation import in_text_form
from repairgym.datasets.exports.selection import Needs, arguments_of, conversation, prompt_of, templated
from repairgym.datasets.trees import Step, sibling_steps, step_pairs
from repairgym.files import content_key
from repairgym.trajectory import Exchange, Message, Trajectory, is_given
from repairgym.versions import FORMAT_VERSION

_IGNORED_LABEL = -100

Fields: TypeAlias = dict[str, Any]
Group: TypeAlias = tuple[Trajectory, ...]
"""The episodes behind a row: one, or a pair."""


@dataclass(frozen=True)
class Format:
    name: str
    summary: str
    rows: Callable[..., Iterator[Fields]]
    columns: dict[str, str]
    """Arrow's names of types, or `json` for any value. `[]` after one makes it a list."""
    needs: Needs = "replies"
    is_byte_exact: bool = False
    """Whether text that is not valid Unicode must be kept, although Arrow cannot read it."""


_TASK = {"repairgym_format": "int64", "instance_id": "string", "repo": "string"}
_EPISODE = {
    "sample": "int64",
    "policy": "string",
    "policy_version": "int64",
    "is_reference": "bool",
    "reward": "float64",
    "resolved": "bool",
    "outcome": "string",
    "stop_reason": "string",
    "truncated": "bool",
    "log_only": "bool",
    "script_only": "bool",
    "tampering": "string",
}
_PART = {"part": "int64", "parts": "int64"}
_TOOLS = {"tools": "json[]", "chat_template_kwargs": "json"}
_POINT = {name: _EPISODE[name] for name in ("sample", "policy", "policy_version", "is_reference")} | {
    "parent": "int64",
    "prompt": "json[]",
    "prompt_ids": "int32[]",
    "log_only": "bool",
    "tools": "json[]",
}
"""What sibling steps share."""
STEP_COLUMNS = {
    "node": "int64",
    "observations": "json[]",
    "completion_ids": "int32[]",
    "logprobs": "float64[]",
    "patch": "string",
    "finished": "bool",
    "count": "int64",
    "value": "float64",
    "rollouts": "int64",
}
SIDES = ("chosen", "rejected")


def _task(episode: Trajectory) -> Fields:
    return {"repairgym_format": FORMAT_VERSION, "instance_id": episode.instance_id, "repo": episode.repo}


def _episode(episode: Trajectory) -> Fields:
    # No null: a reader that infers types from the first rows would find none in it.
    return {name: getattr(episode, name) for name in _EPISODE} | {"stop_reason": episode.stop_reason or ""}


def has_native_calls(episode: Trajectory) -> bool:
    # An export that was read back has the calls, but not the mark.
    return episode.native_calls or any(message.get("tool_calls") for message in episode.messages)


def _tools(*episodes: Trajectory) -> Fields:
    """Give the columns for tools. If calls are text, the prompt lists the tools, so a template must not."""
    is_native = any(map(has_native_calls, episodes))
    return {"tools": episodes[0].tools, "chat_template_kwargs": {} if is_native else {"tools": None}}


def _messages(episode: Trajectory, *, with_prompt: bool = False) -> Iterator[Fields]:
    for part, each in enumerate(episode.conversations()):
        messages, start = conversation(each), len(prompt_of(each))
        prompt, completion = messages[:start], messages[start:]
        place = {"part": part, "parts": 1 + len(episode.further_conversations)}
        texts = {"patch": episode.patch, "messages": _quoting_replies(prompt) + completion}
        if with_prompt:
            texts |= {"prompt": prompt, "completion": completion}
        yield {**_task(episode), **_episode(episode), **place, **texts, **_tools(each)}


def _quoting_replies(prompt: list[Message]) -> list[Message]:
    """Make a prompt's replies part of the user's message, since trainers learn every `assistant` message."""
    if not any(map(is_given, prompt)):
        return prompt
    opening = [message for message in prompt[:1] if message["role"] == "system"]
    texts = (
        f"<earlier_reply>\n{x['content']}\n</earlier_reply>" if x["role"] == "assistant" else x["content"]
        for x in in_text_form(prompt[len(opening) :], ())
    )
    return [*opening, {"role": "user", "content": "\n\n".join(texts)}]


def _tokens(episode: Trajectory) -> Iterator[Fields]:
    for part, sequence in enumerate(episode.tokens):
        pairs = zip(sequence.ids, sequence.loss_mask, strict=True)
        yield {
            **_task(episode),
            **_episode(episode),
            "part": part,
            "parts": len(episode.tokens),
            "input_ids": sequence.ids,
            "loss_mask": sequence.loss_mask,
            # Trainers built on transformers would ignore the mask, and learn the observations too.
            "labels": [token if is_sampled else _IGNORED_LABEL for token, is_sampled in pairs],
            "logprobs": sequence.logprobs,
        }


def _preference(chosen: Trajectory, rejected: Trajectory) -> Iterator[Fields]:
    better, worse = conversation(chosen), conversation(rejected)
    start = len(prompt_of(chosen))
    facts = {
        f"{side}_{name}": value
        for side, episode in zip(SIDES, (chosen, rejected), strict=True)
        for name, value in _episode(episode).items()
    }
    texts = {"prompt": better[:start], "chosen": better[start:], "rejected": worse[start:]}
    yield {**_task(chosen), **facts, **texts, **_tools(chosen, rejected)}


def _point(episode: Trajectory, step: Step) -> Fields:
    known = {name: value for name, value in _episode(episode).items() if name in _POINT}
    prompt = {"prompt": list(map(templated, step.prompt)), "prompt_ids": step.prompt_ids}
    return {
        **_task(episode),
        **known,
        "parent": step.parent,
        **prompt,
        "log_only": step.log_only,
        "tools": step.tools,
    }


def _step(step: Step, reply_column: str, prefix: str) -> Fields:
    facts = {f"{prefix}{name}": getattr(step, name) for name in STEP_COLUMNS}
    return {reply_column: list(map(templated, step.completion)), **facts}


def _step_values(episode: Trajectory) -> Iterator[Fields]:
    for siblings in sibling_steps(episode):
        for step in siblings:
            yield {**_point(episode, step), **_step(step, "completion", ""), **_tools(episode)}


def _step_preferences(episode: Trajectory, min_margin: float) -> Iterator[Fields]:
    for siblings in sibling_steps(episode):
        for better, worse in step_pairs(siblings, min_margin):
            sides = _step(better, "chosen", "chosen_") | _step(worse, "rejected", "rejected_")
            yield {**_point(episode, better), **sides, **_tools(episode)}


def _predictions(episode: Trajectory) -> Iterator[Fields]:
    patch = {"model_name_or_path": episode.policy, "model_patch": episode.patch}
    yield {**_task(episode), **_episode(episode), **patch}


def _atif(episode: Trajectory) -> Iterator[Fields]:
    for part, each in enumerate(episode.conversations()):
        document = _atif_document(each, {**_task(episode), **_episode(episode)})
        yield document | {"session_id": document["session_id"] + f"-{part}" * bool(part)}


@cache
def own_version() -> str:
    return importlib.metadata.version("repairgym")


def _atif_document(episode: Trajectory, facts: dict[str, Any]) -> dict[str, Any]:
    """Convert an episode to Harbor's Agent Trajectory Interchange Format, which refuses unknown keys."""
    steps: list[dict[str, Any]] = [
        {"source": "system" if message["role"] == "system" else "user", "message": message["content"]}
        for message in itertools.takewhile(lambda x: x["role"] != "assistant", episode.messages)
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
    return step | {"is_copied_context": True} if is_given(reply) else step


def _call(call: dict[str, Any], spare_id: str) -> dict[str, Any]:
    arguments = arguments_of(call)
    named = {"tool_call_id": call.get("id") or spare_id, "function_name": call.get("name") or ""}
    if isinstance(arguments, dict):
        return named | {"arguments": arguments}
    return named | {"arguments": {}, "extra": {"malformed_arguments": arguments}}


_FORMATS = (
    Format(
        "messages",
        "A row is an episode: its chat messages up to the last reply, the tools, patch and reward.",
        _messages,
        {**_TASK, **_EPISODE, **_PART, "patch": "string", "messages": "json[]", **_TOOLS},
    ),
    Format(
        "tokens",
        "A row is a sequence of token ids as the policy read and sampled them. `loss_mask` is 1 where it "
        "sampled. An episode has a further `part` for each time that its history was rewritten.",
        _tokens,
        {**_TASK, **_EPISODE, **_PART}
        | {"input_ids": "int32[]", "loss_mask": "int8[]", "labels": "int32[]", "logprobs": "float64[]"},
        needs="tokens",
    ),
    Format(
        "preference",
        "A row is a prompt with the best and the worst episode that followed it.",
        _preference,
        {**_TASK, **{f"{side}_{name}": kind for side in SIDES for name, kind in _EPISODE.items()}}
        | {"prompt": "json[]", "chosen": "json[]", "rejected": "json[]", **_TOOLS},
        needs="one_conversation",
    ),
    Format(
        "step-values",
        "A row is a step of a search: a prompt, a reply, and as its `value` the share of the episodes "
        "after it that the hidden tests found resolved.",
        _step_values,
        {**_TASK, **_POINT, "completion": "json[]", **STEP_COLUMNS, **_TOOLS},
        needs="tree",
    ),
    Format(
        "step-preferences",
        "A row is a prompt in a search, with two replies that were sampled there and differ in value.",
        _step_preferences,
        {**_TASK, **_POINT, "chosen": "json[]", "rejected": "json[]"}
        | {f"{side}_{name}": kind for side in SIDES for name, kind in STEP_COLUMNS.items()}
        | _TOOLS,
        needs="tree",
    ),
    Format(
        "predictions",
        "A row is an episode's patch, as SWE-bench's harness and `repairgym eval` read it.",
        _predictions,
        {**_TASK, **_EPISODE, "model_name_or_path": "string", "model_patch": "string"},
        needs=None,
        is_byte_exact=True,
    ),
    Format(
        "atif",
        "A row is an episode in the Agent Trajectory Interchange Format, with its reward in `extra`.",
        _atif,
        {"schema_version": "string", "session_id": "string", "agent": "json", "steps": "json[]"}
        | {"final_metrics": "json", "extra": "json"},
    ),
)
FORMATS = {form.name: form for form in _FORMATS}
HARNESS_MESSAGES = replace(
    FORMATS["messages"],
    summary="A row is one `part` of an episode: a conversation up to its last reply, with the tools, patch "
    "and reward. `prompt` and `completion` have it as the model read it. In `messages`, any replies that "
    "came with the prompt are quoted in the user's message, so that no trainer learns them again.",
    rows=partial(_messages, with_prompt=True),
    columns=FORMATS["messages"].columns | {"prompt": "json[]", "completion": "json[]"},
)
"""This is `messages` for a harness's episodes. TRL reads `prompt` and `completion` where a row has them."""

"""Answers a harness's calls from a policy, and joins them into conversations with exact token ids.

A harness sends its whole history with each call. If that history goes on from a reply of ours, the call is a
child of that reply's call, and the policy reads the very ids that it sampled. Any other call starts afresh,
as a sub-agent or a compaction does. So the calls form trees, and each branch becomes one conversation.
"""

import asyncio
import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from repairgym.agents.chat import TemplateRefused
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.harnesses.apis import Answer, Request
from repairgym.agents.loop import PolicyOutput, TrajectoryBuilder
from repairgym.agents.policy import (
    ContextFull,
    Episode,
    Policy,
    PromptTooLong,
    Reply,
    RequestRefused,
    token_counts,
)
from repairgym.conversation import (
    for_history,
    in_text_form,
    native_reply,
    text_instructions,
    thought_and_prose,
)
from repairgym.files import content_key
from repairgym.runs.threads import EpisodeThread
from repairgym.trajectory import GIVEN, Conversation, Message, TokenSequence, Turn

_DEFAULT_SECONDS = 3600.0
"""Without `episode_timeout`, a harness that hangs would never end."""


class BudgetSpent(Exception):
    """The episode has reached a limit, so the call gets no answer."""


class Unreadable(Exception):
    """The policy cannot be given this request."""


@dataclass(eq=False)
class _Call:
    parent: "_Call | None"
    asked: str
    """The key of the request's tools and messages."""
    tools: list[dict[str, Any]]
    messages: list[Message]
    """What the policy read after the parent's reply, and then its own."""
    sent: Message
    """That reply as the harness got it."""
    turn: Turn
    extends: bool
    """The prompt starts with all the ids of the parent's sequence, and `reply` has only the rest."""
    reply: Reply
    state: dict[str, Any]
    ended: float
    children: list["_Call"] = field(default_factory=list)

    def path(self) -> list["_Call"]:
        path = [self]
        while parent := path[-1].parent:
            path.append(parent)
        return path[::-1]


def _sequences(path: Sequence[_Call], given: int = 0) -> list[TokenSequence]:
    """Join the ids of a path's calls. The first `given` replies are only context here.

    This gives what `Episode.add_tokens` would, from only the new ids of each call. That needs whole prompts,
    which would take memory by the square of an episode's length, since any call may yet be continued.
    """
    sequences: list[tuple[list[int], list[int], list[float]]] = []
    for at, call in enumerate(path):
        prompt, sampled, is_own = call.reply.prompt_ids, call.reply.token_ids, at >= given
        if not sampled:
            continue
        if not call.extends:
            sequences.append(([], [], []))
        ids, mask, logprobs = sequences[-1]
        ids += [*prompt, *sampled]
        mask += [0] * len(prompt) + [int(is_own)] * len(sampled)
        logprobs += [0.0] * len(prompt) + (list(call.reply.logprobs) if is_own else [0.0] * len(sampled))
    return [TokenSequence(ids=x, loss_mask=mask, logprobs=y) for x, mask, y in sequences if any(mask)]


def _by_value(message: Message) -> str:
    """Key a message. Harnesses write arguments out again in their own way, and drop or rename the rest."""
    calls = []
    for call in message.get("tool_calls") or ():
        arguments = call["function"]["arguments"]
        with suppress(ValueError, RecursionError):
            arguments = json.dumps(json.loads(arguments), sort_keys=True)
        calls.append((call["function"]["name"], arguments))
    return content_key(message["role"], message["content"].strip(), calls)


def _ids_in(message: Message) -> tuple[str, ...]:
    return tuple(call["id"] for call in message.get("tool_calls") or ())


def _for_any_template(messages: Sequence[Message], *, is_opening: bool) -> list[Message]:
    """Leave one system message at most, at the start, and no two user messages in a row."""
    fitted: list[Message] = []
    for message in messages:
        is_opening &= message["role"] == "system"
        role = "user" if message["role"] == "system" and not is_opening else message["role"]
        if role in ("system", "user") and fitted and fitted[-1]["role"] == role:
            fitted[-1] = {"role": role, "content": f"{fitted[-1]['content']}\n\n{message['content']}"}
        else:
            fitted.append(message | {"role": role})
    return fitted


class Calls:
    """The model calls of one episode, within its budgets. It is used on one event loop."""

    def __init__(
        self,
        start: Episode,
        policy: Policy,
        config: EpisodeConfig,
        max_steps: int,
        thread: EpisodeThread,
        on_turn: Callable[[Turn], object] | None = None,
    ) -> None:
        """`start` names the episode, and `thread` runs a policy that is not async."""
        self.policy, self._start, self._config, self._thread = policy, start, config, thread
        self._on_turn, self._max_steps, self._tokens_left = on_turn, max_steps, config.max_episode_tokens
        self._calls: list[_Call] = []
        self._by_history: dict[str, list[_Call]] = {}
        self._keys_by_ids: dict[tuple[str, ...], str] = {}
        self._ids: set[str] = set()
        self.histories: dict[str, Sequence[Message]] = {}
        """For each answer that a request may name by its id, the conversation as the harness has it."""
        # Calls that ran side by side could each spend all the tokens that are left.
        self._in_turn = asyncio.Lock() if config.max_episode_tokens else nullcontext()
        self._started, self._waited, self._under_way = time.perf_counter(), 0.0, 0
        self._asked, self._last_reply = 0, self._started
        self.spent_budget = ""
        """The stop reason, once a call has met a limit."""
        self.is_context_full = False
        """The latest call was refused for its length."""
        self.policy_seconds = 0.0

    @property
    def max_context(self) -> int:
        return int(getattr(self.policy, "max_context", self._config.max_context))

    def must_stop(self) -> bool:
        """Tell whether a budget is spent. Any thread may ask. A call under way may be in a queue."""
        if not (self.spent_budget or self._under_way) and self._is_out_of_time():
            self.spent_budget = "episode_timeout"
        return bool(self.spent_budget)

    def _is_out_of_time(self) -> bool:
        seconds = time.perf_counter() - self._started - self._waited
        return seconds >= (self._config.episode_timeout or _DEFAULT_SECONDS)

    async def answer(self, request: Request) -> Answer:
        """Sample a reply. Raises `ContextFull`, `BudgetSpent`, `Unreadable`, or the policy's own error."""
        async with self._in_turn:
            limits = {
                "max_steps": self._asked == self._max_steps,
                "max_episode_tokens": self._tokens_left == 0,
                "episode_timeout": self._is_out_of_time(),
            }
            self.spent_budget = self.spent_budget or next((x for x, is_met in limits.items() if is_met), "")
            if self.spent_budget:
                raise BudgetSpent
            self._asked += 1
            self._under_way, started = self._under_way + 1, time.perf_counter()
            try:
                return await self._answer(request, self._asked)
            finally:
                self._under_way -= 1
                self.policy_seconds += time.perf_counter() - started

    async def _answer(self, request: Request, number: int) -> Answer:
        keys = self._keys(request)
        replies = [at for at, message in enumerate(request.messages) if message["role"] == "assistant"]
        after = replies[-1] + 1 if replies else 0
        goes_on = 0 < after < len(request.messages)
        parent = self._parent(keys[after], request.messages[after - 1]) if goes_on else None
        new = self._following(parent, request.messages[after - 1 :]) if parent else self._opening(request)
        episode = self._episode(parent, new, request, number)
        known = episode.tokens[-1].ids if episode.tokens else None
        if parent and not parent.children:
            parent.turn = parent.turn.model_copy(update={"env_seconds": time.perf_counter() - parent.ended})
        output = await self._ask(episode, is_first=number == 1)
        reply, sent = self._read(output.reply, request)
        episode.add_reply(replace(reply, token_ids=()))
        prompt_tokens, sampled_tokens = token_counts(reply)
        functions = (call["function"] for call in sent["tool_calls"])
        turn = Turn(
            calls=[{"name": x["name"], "arguments": json.loads(x["arguments"])} for x in functions],
            prompt_tokens=prompt_tokens,
            sampled_tokens=sampled_tokens,
            cut_off=reply.cut_off,
            policy_seconds=output.seconds,
        )
        extends = known is not None and list(reply.prompt_ids[: len(known)]) == known
        reply = replace(reply, prompt_ids=reply.prompt_ids[len(known or ()) * extends :])
        messages = [*new, episode.messages[-1]]
        state, ended = episode.state, time.perf_counter()
        self._add(_Call(parent, keys[-1], request.tools, messages, sent, turn, extends, reply, state, ended))
        if replies and reply.cut_off and prompt_tokens + sampled_tokens >= self.max_context:
            # A harness would take half a reply for the model's last word, where a refusal has it compact.
            self.is_context_full = True
            raise ContextFull
        answer = Answer(f"{number:05}", sent, reply.cut_off, prompt_tokens, sampled_tokens)
        echoed = {"role": "assistant", "content": sent["content"]}
        echoed |= {"tool_calls": sent["tool_calls"]} if sent["tool_calls"] else {}
        if request.may_be_continued:
            self.histories[answer.id] = [*request.messages, echoed]
        return answer

    async def _ask(self, episode: Episode, *, is_first: bool) -> PolicyOutput:
        """Ask the policy. A first call that it cannot read is an error, since the model had no chance.

        Later the model's own commands can make calls, and they must not be able to void a failing episode.
        """
        try:
            output = await TrajectoryBuilder(episode, self._config).ask(self.policy, self._thread)
        except (PromptTooLong, TemplateRefused, RequestRefused) as error:
            if is_first:
                raise
            if not isinstance(error, PromptTooLong):
                raise Unreadable("The model does not take these messages or tools.") from error
            output = None
        self.is_context_full = output is None
        if output is None:
            raise self._start.context_error(f"a context of {self.max_context}") if is_first else ContextFull
        return output

    def _parent(self, history: str, reply: Message) -> _Call | None:
        """Find the call that gave a reply. Among equal ones, prefer its ids, and then one not yet used."""
        # Where nothing at all tells two apart, the earlier one was a retry.
        distinct = {
            (_ids_in(x.sent), tuple(x.reply.token_ids), x.reply.text, x.reply.reasoning): x
            for x in self._by_history.get(history, ())
        }
        calls, ids = reversed(distinct.values()), _ids_in(reply)
        return min(calls, key=lambda x: (_ids_in(x.sent) != ids, bool(x.children)), default=None)

    def _keys(self, request: Request) -> list[str]:
        """Key the tools, and then each longer start of the history. Our own ids identify a reply's calls."""
        keys = (self._keys_by_ids.get(_ids_in(x)) or _by_value(x) for x in request.messages)
        return list(itertools.accumulate(keys, content_key, initial=content_key(request.tools)))

    def _opening(self, request: Request) -> list[Message]:
        """Give a whole history the form in which the policy reads it."""
        messages: list[Message] = []
        for message in _for_any_template(request.messages, is_opening=True):
            if calls := message.get("tool_calls"):
                message = message | {"tool_calls": for_history(calls, ())}
            messages.append(message)
        if self.policy.native_calls:
            return messages
        if request.tools:
            taught = {"role": "system", "content": text_instructions(request.tools)}
            messages.insert(messages[0]["role"] == "system", taught)
        return _for_any_template(in_text_form(messages, ()), is_opening=True)

    def _following(self, parent: _Call, messages: Sequence[Message]) -> list[Message]:
        """Convert the answers to the parent's reply for the policy. `messages` starts with that reply."""
        ours = dict(zip(_ids_in(messages[0]), _ids_in(parent.sent), strict=True))
        new = [
            x | {"tool_call_id": ours.get(x["tool_call_id"], x["tool_call_id"])} if x["role"] == "tool" else x
            for x in messages[1:]
        ]
        if "tool_calls" not in parent.messages[-1]:
            new = in_text_form([parent.sent, *new], ())[1:]
        return _for_any_template(new, is_opening=False)

    def _episode(self, parent: _Call | None, new: list[Message], request: Request, number: int) -> Episode:
        path, state = (parent.path(), parent.state) if parent else ([], {})
        return replace(
            self._start,
            # A retry must not sample the same reply again.
            seed=int(content_key(self._start.seed, number)[:8], 16),
            messages=[*(message for call in path for message in call.messages), *new],
            tools=request.tools,
            tokens=_sequences(path),
            state={key: dict(x) if isinstance(x, dict) else x for key, x in state.items()},
            tokens_left=min(filter(None, (self._tokens_left, request.max_tokens)), default=None),
        )

    def _read(self, reply: Reply, request: Request) -> tuple[Reply, Message]:
        """Give a reply as the policy's history is to have it, and as the harness is to get it."""
        if reply.cut_off:  # A server may close the JSON of a call that was cut off.
            reply = replace(reply, tool_calls=())
        thought, prose = thought_and_prose(reply.text)
        calls = reply.tool_calls
        reads_text = request.tools and not (calls or reply.cut_off or self.policy.native_calls)
        if reads_text and (read := native_reply(reply.text, request.tools)):
            prose, calls = read["content"], read["tool_calls"]
        named = for_history([{**call, "id": self._new_id(call.get("id"))} for call in calls], ())
        sent = {
            "role": "assistant",
            "content": prose,
            "reasoning_content": reply.reasoning or thought,
            "tool_calls": [{key: call[key] for key in ("id", "type", "function")} for call in named],
        }
        return replace(reply, tool_calls=named) if reply.tool_calls else reply, sent

    def _new_id(self, wanted: object) -> str:
        """Give an id that no other call of the episode has. A server may want its own back."""
        spare = (f"call{number:05}" for number in itertools.count(len(self._ids)))
        own = [wanted] if wanted and isinstance(wanted, str) else []
        self._ids.add(chosen := next(x for x in itertools.chain(own, spare) if x not in self._ids))
        return chosen

    def _add(self, call: _Call) -> None:
        self._calls.append(call)
        if call.parent:
            call.parent.children.append(call)
        self._by_history.setdefault(content_key(call.asked, key := _by_value(call.sent)), []).append(call)
        if ids := _ids_in(call.sent):
            self._keys_by_ids[ids] = key
        # Calls that waited side by side have held the episode up only once.
        self._waited += min(call.reply.waited_seconds, call.ended - self._last_reply)
        self._last_reply = call.ended
        if self._tokens_left is not None:
            self._tokens_left = max(0, self._tokens_left - call.turn.sampled_tokens)
        if self._on_turn:
            self._on_turn(call.turn)

    def conversations(self) -> Iterator[tuple[Conversation, list[TokenSequence]]]:
        """Yield each conversation with its token sequences. Every reply that was used is in exactly one.

        A reply that led nowhere and was asked for again is a retry, and is left out.
        """
        latest = {call.asked: call for call in self._calls}
        kept = [call for call in self._calls if call.children or latest[call.asked] is call]
        depths: dict[_Call, int] = {}
        for call in reversed(kept):
            depths[call] = 1 + max((depths.get(x, 0) for x in call.children), default=0)
        taken: set[_Call] = set()
        for first in (call for call in kept if call not in taken):
            path = first.path()
            given = len(path) - 1
            while children := [x for x in path[-1].children if x in depths]:
                path.append(max(children, key=depths.__getitem__))
            taken.update(path)
            tokens = _sequences(path, given)
            yield _conversation(path, given, len(tokens)), tokens


def _conversation(path: Sequence[_Call], given: int, sequences: int) -> Conversation:
    own = {id(call.messages[-1]): call.turn for call in path[given:]}
    messages = [message for call in path for message in call.messages]
    return Conversation(
        messages=[x | GIVEN if x["role"] == "assistant" and id(x) not in own else x for x in messages],
        turns=[own.get(id(x), Turn()) for x in messages if x["role"] == "assistant"],
        tools=path[-1].tools,
        sequences=sequences,
    )

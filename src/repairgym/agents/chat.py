"""Turns episodes into token ids in a model's own chat format, and sampled ids into replies.

A template is only ever run on a short stand-in for the past, so it has no chance to rewrite the real one, and
a sampled reply is never tokenised again. What a template can do is found by trying it.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.policy import Episode, Reply
from repairgym.conversation import (
    NOT_RUN,
    Tools,
    calls_as_action,
    for_history,
    has_own_syntax,
    in_native_form,
    in_text_form,
    native_reply,
    thought_and_prose,
)
from repairgym.datasets.exports.selection import templated
from repairgym.errors import InputError
from repairgym.thoughts import closing_mark
from repairgym.trajectory import GIVEN, Message, TokenSequence, Trajectory, is_given

# Private-use characters, which no template treats specially.
_BEFORE, _REPLY, _AFTER, _BREAK = (f"\ue000{x}\ue000" for x in ("before", "reply", "after", "break"))
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_PARAMETERS = {
    "type": "object",
    "properties": {"text": {"type": "string", "description": "."}},
    "required": [],
}
_PROBE_TOOLS = [
    {"type": "function", "function": {"name": "probe", "description": "?!?", "parameters": _PARAMETERS}}
]
_OPEN_TAG = re.compile(r"(?:<[^<>\s]*|\[[^\[\]\s]*)\Z")
_OMITTED = "[This output was removed to save room.]"
_FRAME_TOKENS = 64
"""Room for what a template puts around an answer."""


class TemplateRefused(InputError):
    """A chat template cannot render these messages."""


class _Ending(NamedTuple):
    stop: str
    """The token with which a model ends such a reply."""
    closer: str
    """What stands in its place once the conversation goes on, or "" if the template has nothing there."""


class ChatTemplate:
    """A tokenizer's chat template, with the options that it is given."""

    def __init__(self, tokenizer: Any, options: dict[str, Any] | None = None) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                f"{tokenizer.name_or_path} has no chat template. Give an instruction-tuned model."
            )
        self._tokenizer, self._options, source = tokenizer, options or {}, str(tokenizer.chat_template)
        for name in self._options:
            if not re.search(rf"\b{re.escape(name)}\b", source):
                raise InputError(
                    f"`template_options` has `{name}`, which the chat template of {tokenizer.name_or_path} "
                    "does not read. Correct or remove it."
                )
        added = [x for x in tokenizer.added_tokens_decoder.values() if len(x.content.strip()) > 1]
        self._special = _any_of([x.content for x in added if x.special])
        self._marks = _any_of([x.content for x in added if x.special or x.content in source])
        self._endings: dict[bool, _Ending] = {}

    def render(self, messages: Sequence[Message], tools: Tools = (), *, opens_reply: bool = True) -> str:
        if tools and not self._lists_tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            first, *rest = messages
            messages, tools = [first | {"content": f"{first['content']}\n\nTools:\n{listed}"}, *rest], ()
        return self._render(self._prepared(messages), tools, opens_reply)

    def tokenize(self, text: str) -> list[int]:
        pieces = self._tokenizer(text.split(_BREAK), add_special_tokens=False, verbose=False)["input_ids"]
        return [token for piece in pieces for token in piece]

    def after_reply(self, reply: Message, answers: Sequence[Message], last_token: str) -> str:
        """Render what follows a reply that ends in `last_token`, up to the next reply."""
        calls = reply.get("tool_calls") or []
        names = [call["function"]["name"] for call in calls[: None if self.has_parallel_calls else 1]]
        stand_in = _stand_in(*names)
        for own, real in zip(stand_in.get("tool_calls", ()), calls, strict=False):
            own["id"] = real["id"]
        tail = self._after(_REPLY, [_user("."), stand_in, *answers])
        has_stopped = last_token in self.stops or (calls and self._special.fullmatch(last_token))
        if (calls or has_stopped) and (closer := self._ending(bool(calls)).closer) and closer in tail:
            # The model has written all of its reply, though a stop string may have kept it from closing it.
            return ("" if has_stopped else closer) + tail.partition(closer)[2]
        return tail

    def reply_text(self, reply: Message, before: Message) -> str:
        """Render a reply as the model would have to sample it after `before`, up to its stop token."""
        past = (
            [_user("."), _stand_in("probe"), _answer(_BEFORE)]
            if before["role"] == "tool"
            else [_user(_BEFORE)]
        )
        prompt, ending = self._after(_BEFORE, past), self._ending(bool(reply.get("tool_calls")))
        thought, prose = thought_and_prose(reply["content"])
        if thought and self._has_thoughts and not reply.get("reasoning_content"):
            reply = reply | {"content": prose, "reasoning_content": thought}
        thought, closer = reply.get("reasoning_content") or "", closing_mark(prompt)
        if not (reply["content"] or thought or reply.get("tool_calls")):
            return closer + ending.stop
        whole = self._after(_BEFORE, [*past, reply], opens_reply=False)
        if not whole.startswith(prompt) and not closer:  # The prompt has ruled a thought out.
            whole = self._after(_BEFORE, [*past, reply | {"reasoning_content": ""}], opens_reply=False)
        shared = "".join(_shared_start(prompt, whole))
        text = whole[len(shared if shared == prompt else _OPEN_TAG.sub("", shared)) :]
        if closer and closer not in text:
            text = f"{self._escaped(thought, self._special)}{closer}{text}"
        if ending.stop in text:
            return text.rpartition(ending.stop)[0] + ending.stop
        return (text if ending.closer else self._escaped(reply["content"], self._special)) + ending.stop

    @cached_property
    def has_tools(self) -> bool:
        """Whether it writes calls that we can read, and shows their answers."""
        with suppress(TemplateRefused):
            call = _stand_in("probe")
            text = self.reply_text(call, _user(".")).removesuffix(self._ending(True).stop)
            read = native_reply(text, ()) or {"tool_calls": []}
            is_same = [x["function"] for x in read["tool_calls"]] == [call["tool_calls"][0]["function"]]
            return is_same and _AFTER in self.render([_user("."), call, _answer(_AFTER)])
        return False

    @cached_property
    def has_parallel_calls(self) -> bool:
        with suppress(TemplateRefused):
            return "second" in self.render([_user("."), _stand_in("probe", "second")], opens_reply=False)
        return False

    @cached_property
    def stops(self) -> set[str]:
        return {*self._ending(False), *self._ending(self.has_tools)} - {""}

    @cached_property
    def _lists_tools(self) -> bool:
        return "?!?" in self._render([_user(".")], _PROBE_TOOLS, True)

    @cached_property
    def _has_thoughts(self) -> bool:
        return _AFTER in self.render(
            [_user("."), _stand_in() | {"reasoning_content": _AFTER}], opens_reply=False
        )

    def _ending(self, has_calls: bool) -> _Ending:
        if has_calls not in self._endings:
            self._endings[has_calls] = self._find_ending(has_calls)
        return self._endings[has_calls]

    def _find_ending(self, has_calls: bool) -> _Ending:
        """Compare how the template ends a last reply with how it ends one that is answered."""
        reply, answer = (_stand_in("probe"), _answer(_AFTER)) if has_calls else (_stand_in(), _user(_AFTER))
        last = self._after(_REPLY, [_user("."), reply], opens_reply=False)
        between = self._after(_REPLY, [_user("."), reply, answer]).partition(_AFTER)[0]
        eos = str(self._tokenizer.eos_token)
        if not self._marks.search(self._after(_REPLY, [_user("."), _stand_in()], opens_reply=False)):
            # As in GLM, a reply ends with the mark of the role that answers it.
            mark = self._special.match(between.removeprefix(last.rstrip()).lstrip())
            return _Ending(mark[0], mark[0]) if mark else _Ending(eos, "")
        ends, goes_on = self._marks.findall(last), self._marks.findall(between)
        if shared := _shared_start(ends, goes_on):
            # Some templates always open the next reply, so their last marks are no part of this one.
            always_opens = self.render([_user(".")]) == self.render([_user(".")], opens_reply=False)
            likely = [eos, self._ending(False).stop] if has_calls else [eos, *shared[: int(always_opens)]]
            stop = next((mark for mark in likely if mark in shared), shared[-1])
            return _Ending(stop, stop)
        mark = self._marks.match(between.lstrip())
        return _Ending(ends[0] if ends else eos, mark[0] if mark else "")

    def _after(self, mark: str, messages: Sequence[Message], *, opens_reply: bool = True) -> str:
        _, found, rest = self.render(messages, opens_reply=opens_reply).partition(mark)
        if not found:
            raise TemplateRefused(
                f"{self._tokenizer.name_or_path}: the chat template drops earlier messages. "
                "Set `rewrite_history = true`."
            )
        return rest

    def _prepared(self, messages: Sequence[Message]) -> list[Message]:
        """Give messages the keys that any template may read, and keep their text from being markup."""
        prepared: list[Message] = []
        calls: dict[object, dict[str, str]] = {}
        for given in messages:
            message = self._escaped(
                templated(given), self._marks if given["role"] == "tool" else self._special
            )
            thought = {key: message.pop(key, None) for key in _THOUGHT_KEYS}["reasoning_content"]
            message |= dict.fromkeys(_THOUGHT_KEYS if thought else (), thought)
            for call in message.get("tool_calls", ()):
                # Mistral's templates want nine letters and digits.
                calls[call.get("id")] = {
                    "tool_call_id": f"call{len(calls):05}",
                    "name": call["function"]["name"],
                }
                own = call.get("id") if re.fullmatch(r"[A-Za-z0-9]{9}", str(call.get("id"))) else None
                known = calls[call.get("id")]
                call["id"] = known["tool_call_id"] = own or known["tool_call_id"]
            prepared.append(message | calls.get(message.get("tool_call_id", ()), {}))
        return prepared

    def _escaped(self, value: Any, marks: re.Pattern[str]) -> Any:
        """Split text that spells a control token, so that a file's content cannot end the turn."""
        if isinstance(value, dict):
            return {key: self._escaped(item, marks) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item, marks) for item in value]
        if not isinstance(value, str):
            return value
        return marks.sub(
            lambda mark: mark[0][0] + _BREAK + mark[0][1:], value.encode(errors="replace").decode()
        )

    def _render(self, messages: Sequence[Message], tools: Tools, opens_reply: bool) -> str:
        import jinja2

        options = (
            self._options | {"add_generation_prompt": opens_reply} | ({"tools": list(tools)} if tools else {})
        )
        errors = []
        for variant in _variants(messages):
            try:
                return str(self._tokenizer.apply_chat_template(variant, tokenize=False, **options))
            except (jinja2.TemplateError, TypeError) as error:
                errors.append(error)
        raise TemplateRefused(f"{self._tokenizer.name_or_path}: the chat template failed: {errors[0]}")


def _variants(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """Yield the messages, and then the other ways in which some templates want them."""
    yield messages
    if any("tool_calls" in message for message in messages):
        yield list(map(_with_arguments_as_text, messages))
        # gpt-oss takes prose before a call as its thought, and refuses both.
        yield [
            x | {"content": "", "thinking": f"{x['thinking']}\n\n{x['content']}".strip()}
            if "tool_calls" in x and "thinking" in x
            else x
            for x in messages
        ]
    if any(map(_is_empty_reply, messages)):
        yield from _variants([x | {"content": "(empty)"} if _is_empty_reply(x) else x for x in messages])
    elif messages[0]["role"] == "system" and messages[1:]:
        system, first, *rest = messages
        yield from _variants([first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest])


def _is_empty_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not (message["content"].strip() or "tool_calls" in message)


def _with_arguments_as_text(message: Message) -> Message:
    calls = [
        x
        | {
            "function": x["function"]
            | {"arguments": json.dumps(x["function"]["arguments"], ensure_ascii=False)}
        }
        for x in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _shared_start(first: Sequence[str], second: Sequence[str]) -> list[str]:
    return [x for x, _ in itertools.takewhile(lambda x: x[0] == x[1], zip(first, second, strict=False))]


def _any_of(texts: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _answer(text: str) -> Message:
    return {"role": "tool", "tool_call_id": "call00000", "content": text}


def _stand_in(*names: str) -> Message:
    """Make a reply that calls these tools. `_REPLY` marks the last text in it."""
    calls = [
        {"id": f"call{at:05}", "type": "function", "function": {"name": name, "arguments": {"text": text}}}
        for at, (name, text) in enumerate(zip(names, [*"." * (len(names) - 1), _REPLY], strict=False))
    ]
    return {"role": "assistant", **({"content": "", "tool_calls": calls} if calls else {"content": _REPLY})}


class ChatEncoder:
    """Builds each prompt of an episode, and reads each reply. `max_context` is the model's, in tokens."""

    def __init__(
        self, tokenizer: Any, config: EpisodeConfig | None = None, max_context: int | None = None
    ) -> None:
        self.tokenizer, self._config = tokenizer, config or EpisodeConfig(tool_calls="text")
        self.template = ChatTemplate(tokenizer, self._config.template_options)
        self._max_context = max_context or self._config.max_context
        self._longest_prompt = self._max_context - min(self._config.max_new_tokens, self._max_context // 4)
        self._compacts = self._config.compact is not False and not self._config.harness
        self.native_calls = self._config.prefers_native_calls and self.template.has_tools
        if self._config.tool_calls == "native" and not self.native_calls:
            raise InputError(
                f"The chat template of {tokenizer.name_or_path} has no tool calls that can be read. "
                'Set `tool_calls = "text"`.'
            )

    def prompt(self, episode: Episode) -> list[int]:
        """Return the token ids that the model reads before its next reply."""
        ids = self.whole_prompt(episode)
        if not (self._compacts and len(ids) > self._longest_prompt and episode.turn):
            return ids
        first = replace(episode, messages=episode.messages[: _reply_places(episode.messages)[0]], tokens=[])
        half = (self._longest_prompt + len(self.whole_prompt(first))) // 2
        for compacted in self.compactions(episode):
            if len(compacted) <= half:
                break
        return compacted if len(compacted) <= self._longest_prompt else ids

    def whole_prompt(self, episode: Episode) -> list[int]:
        """Return the next prompt without any further compaction."""
        messages = episode.messages
        if self._config.rewrite_history or not episode.tokens:
            return self.encode(messages, episode.tools if self.native_calls else ())
        last = _reply_places(messages)[-1]
        return self.extend(episode.tokens[-1].ids, messages[last + 1 :], messages[last])

    def compactions(self, episode: Episode) -> Iterator[list[int]]:
        """Yield ever shorter prompts: old outputs and thoughts go first, and then old turns."""
        messages, starts = episode.messages, _reply_places(episode.messages)
        turns = [messages[start:end] for start, end in itertools.pairwise([*starts, len(messages)])]
        whole = kept = len(turns)
        while kept:
            old = [_shortened(x) for turn in turns[-kept:-whole] for x in turn]
            shortened = [*messages[: starts[0]], *old, *itertools.chain(*turns[-whole:])]
            yield self.encode(shortened, episode.tools if self.native_calls else ())
            whole, kept = (whole * 2 // 3, kept) if whole > 1 else (1, kept * 2 // 3)

    def reply(
        self,
        tools: Tools,
        prompt: list[int],
        ids: list[int],
        logprobs: list[float],
        *,
        has_stop: bool,
        cut_off: bool,
    ) -> Reply:
        """Read sampled ids. With `has_stop` the last of them ends the turn, and is no part of the text."""
        text = self.decode(ids[:-1] if has_stop else ids)
        room = max(self._longest_prompt - len(prompt) - len(ids), self._compacts * self._max_context // 8)
        reply = Reply(text, prompt, ids, logprobs, cut_off=cut_off, room=room - _FRAME_TOKENS)
        if not (tools and self.native_calls) or cut_off or not (read := native_reply(text, tools)):
            return reply
        reasoning = read.get("reasoning_content", "")
        return replace(reply, text=read["content"], tool_calls=read["tool_calls"], reasoning=reasoning)

    def decode(self, ids: Sequence[int]) -> str:
        """Decode ids with their special tokens, since some models write their calls with those."""
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def encode(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        """Encode a whole conversation, up to where the model's reply begins."""
        return self.template.tokenize(self.template.render(self.fitted(messages), tools))

    def extend(
        self, history: Sequence[int], answers: Sequence[Message], reply: Message | None = None
    ) -> list[int]:
        """Append `answers` to `history`, which ends with a sampled reply, up to the next reply."""
        tail = self.template.after_reply(reply or {}, answers, self.decode(history[-1:]))
        return [*history, *self.template.tokenize(tail)]

    def fitted(self, messages: Sequence[Message]) -> list[Message]:
        """Give each of a reply's calls a turn of its own, if the template takes only one."""
        if not any(len(x.get("tool_calls") or ()) > 1 for x in messages) or self.template.has_parallel_calls:
            return list(messages)
        fitted: list[Message] = []
        waiting: list[Message] = []
        for message in messages:
            if calls := message.get("tool_calls"):
                empty = {"role": "assistant", "content": "", **(GIVEN if is_given(message) else {})}
                waiting = [empty | {"tool_calls": [call]} for call in calls[1:]]
                message = message | {"tool_calls": calls[:1]}
            elif message["role"] == "tool" and fitted[-1]["role"] == "tool":
                if message["content"] == NOT_RUN or not waiting:
                    continue
                fitted.append(waiting.pop(0))
            fitted.append(message)
        # A recording may end at its last reply, without the answers between that reply's calls.
        for reply in waiting if messages[-1].get("tool_calls") else ():
            fitted += [_answer(_OMITTED) | {"tool_call_id": fitted[-1]["tool_calls"][0]["id"]}, reply]
        return fitted


def _shortened(message: Message) -> Message:
    if message["role"] == "assistant":
        return message | {"content": thought_and_prose(message["content"] or "")[1], "reasoning_content": ""}
    return message | {"content": min(message["content"], _OMITTED, key=len)}


class Transcriber:
    """Lays a recorded episode out as a sampler with this encoder does, turn by turn."""

    def __init__(self, tokenizer: Any, config: EpisodeConfig, max_context: int | None = None) -> None:
        self._tokenizer, self._config = tokenizer, config
        self._chat = ChatEncoder(tokenizer, config, max_context)
        self._text_chat = ChatEncoder(
            tokenizer, config.model_copy(update={"tool_calls": "text"}), max_context
        )
        self._special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self._special |= {tokenizer.eos_token_id}

    @property
    def opening(self) -> list[int]:
        """The token with which the chat template begins every conversation."""
        return self._chat.encode([{"role": "system", "content": "."}, _user(".")])[:1]

    def converted(self, messages: Sequence[Message], tools: Tools) -> list[Message]:
        """Give a conversation the form in which this model would have had it."""
        chat = self._chat_for(messages, tools)
        return (
            chat.fitted(in_native_form(messages, tools))
            if chat.native_calls
            else in_text_form(messages, tools)
        )

    def encode(self, messages: Sequence[Message], tools: Tools = ()) -> list[TokenSequence]:
        """Encode replies that this model did not sample. Each is as the template writes it, to its stop."""
        chat, messages = self._chat_for(messages, tools), self.converted(messages, tools)
        episode = Episode("", tools=list(map(dict, tools)))
        for message in messages:
            if message["role"] == "assistant" and not is_given(message):
                ids = chat.template.tokenize(chat.template.reply_text(message, episode.messages[-1]))
                episode.add_tokens(Reply("", chat.prompt(episode), ids, [0.0] * len(ids)))
            episode.messages.append(message)
        return episode.tokens

    def agrees(self, episode: Trajectory | Episode) -> bool:
        """Whether the token ids say what the messages say: the same replies, after the same prompts."""
        messages, tools = episode.messages, episode.tools
        if not all(isinstance(x.get(key), str) for x in messages for key in ("role", "content")):
            return False
        spans, places = (
            [(x, span) for x in episode.tokens for span in x.sampled_spans()],
            _reply_places(messages),
        )
        if not (places and places[0] and len(spans) == len(places)):
            return False
        chat, again = self._chat_for(messages, tools), Episode("", tools=tools)
        for (sequence, (start, end)), at in zip(spans, places, strict=True):
            prompt, ids, again.messages = sequence.ids[:start], sequence.ids[start:end], messages[:at]
            if not (all(0 <= x < 2**31 for x in ids) and self._spells(chat, tools, ids, messages[at])):
                return False
            # Any compaction will do, since the sampler's context may have been another than ours.
            if prompt != chat.whole_prompt(again) and prompt not in chat.compactions(again):
                return False
            again.add_tokens(Reply("", prompt, ids, [0.0] * len(ids)))
        return [(x.ids, x.loss_mask) for x in again.tokens] == [(x.ids, x.loss_mask) for x in episode.tokens]

    def agrees_on_step(self, step: Episode) -> bool:
        """Whether a step's tokens open with its first prompt, and their masked part spells its last reply."""
        [sequence], [reply], places = step.tokens, _sampled_runs(step.tokens), _reply_places(step.messages)
        chat = self._chat_for(step.messages, step.tools)
        opening = chat.prompt(Episode("", messages=step.messages[: places[0]], tools=step.tools))
        return (
            0 <= min(sequence.ids) <= max(sequence.ids) < len(self._tokenizer)
            and sequence.ids[: len(opening)] == opening
            and self._spells(chat, step.tools, reply, step.messages[places[-1]])
        )

    def agrees_on_actions(self, episode: Trajectory) -> bool:
        """Whether the env was given what the ids say. Check `agrees` first."""
        for ids, (reply, turn, _) in zip(_sampled_runs(episode.tokens), episode.exchanges(), strict=True):
            if reply.get("tool_calls"):
                read = native_reply(self._texts(ids)[-1], episode.tools) or {}
                allowed: list[str | None] = [calls_as_action(read["tool_calls"])]
            else:
                allowed = [None, ""] if turn.cut_off else [None]
            if turn.action not in allowed:
                return False
        return True

    def agrees_on_cuts(self, episode: Trajectory) -> bool:
        """Whether just the replies without a stop token are marked `cut_off`. Check `agrees` first."""
        replies = zip(_sampled_runs(episode.tokens), episode.exchanges(), strict=True)
        return [x.cut_off for x in episode.turns] == [
            self._chat.decode(ids) == x.reply["content"] for ids, x in replies
        ]

    def prompt(self, episode: Trajectory) -> list[int]:
        """Return what the model would read before one more reply."""
        so_far = Episode("", messages=episode.messages, tools=episode.tools, tokens=episode.tokens)
        return self._chat_for(episode.messages, episode.tools).prompt(so_far)

    def _chat_for(self, messages: Sequence[Message], tools: Tools) -> ChatEncoder:
        keeps_syntax = has_own_syntax(messages) and not self._config.tool_calls
        return self._chat if tools and not keeps_syntax else self._text_chat

    def _texts(self, ids: list[int]) -> list[str]:
        """Decode a reply, and again without its last token if that may be a stop token."""
        return list(map(self._chat.decode, (ids, ids[:-1]) if ids[-1] in self._special else (ids,)))

    def _spells(self, chat: ChatEncoder, tools: Tools, ids: list[int], message: Message) -> bool:
        texts = self._texts(ids)
        if not message.get("tool_calls"):
            return message["content"].encode(errors="replace").decode() in texts
        read = chat.native_calls and native_reply(texts[-1], tools)
        return bool(read) and _said(read or {}) == _said(message)


def _said(reply: Message) -> tuple[object, ...]:
    calls = for_history(reply["tool_calls"], ())
    return reply["content"], reply.get("reasoning_content"), [call["function"] for call in calls]


def _reply_places(messages: Sequence[Message]) -> list[int]:
    return [at for at, message in enumerate(messages) if message["role"] == "assistant"]


def _sampled_runs(sequences: Sequence[TokenSequence]) -> Iterator[list[int]]:
    return (sequence.ids[start:end] for sequence in sequences for start, end in sequence.sampled_spans())

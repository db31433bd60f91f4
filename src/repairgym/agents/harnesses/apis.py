"""Reads requests and writes replies in OpenAI's chat and responses APIs, and in Anthropic's messages API.

Each is turned into one neutral form: chat messages whose content is text, and function schemas. A reply is
sampled whole, and a stream plays it back. Malformed input raises one of `MALFORMED`.
"""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from repairgym.conversation import is_too_deep
from repairgym.trajectory import Message

Json = dict[str, Any]
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
MODEL = "repairgym"
"""The name that is listed. A request may give any."""
_NOT_TEXT = "[An attachment was left out. Only text can be read.]"
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class Answer(NamedTuple):
    """A reply, as the harness is to see it."""

    id: str
    message: Message
    """It has `content`, `reasoning_content` and `tool_calls`, each of which may be empty."""
    cut_off: bool
    prompt_tokens: int
    sampled_tokens: int


class Refusal(NamedTuple):
    status: int
    message: str
    code: str | None = None


def _text(content: object) -> str:
    """Join a message's parts. Thoughts and calls are read apart, and anything else is left out."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise TypeError("`content` should be text or a list of parts")
    parts = (x for x in content if x.get("type") not in ("thinking", "redacted_thinking", "tool_use"))
    return "\n".join(x.get("text", x.get("refusal", _NOT_TEXT)) for x in parts)


def _string(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` should be text")
    return value


def _call(call_id: object, name: object, arguments: object) -> Json:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    function = {"name": _string(name, "name"), "arguments": text}
    return {"id": _string(call_id, "id"), "type": "function", "function": function}


def _answer_to(call_id: object, content: object) -> Message:
    return {"role": "tool", "tool_call_id": _string(call_id, "id"), "content": _text(content)}


def _tool(name: object, description: object, schema: Mapping[str, Any] | None) -> Json:
    properties = {
        k: x if isinstance(x, dict) else {} for k, x in (schema or {}).get("properties", {}).items()
    }
    for each in properties.values():
        if not isinstance(each.get("description", ""), str):
            del each["description"]
    parameters = {"type": "object", **(schema or {}), "properties": properties}
    if is_too_deep(parameters) or not isinstance(parameters.get("required", []), list):
        raise ValueError("a tool's schema is malformed, or nested too deeply")
    described = {"name": _string(name, "name"), "description": _string(description or "", "description")}
    return {"type": "function", "function": described | {"parameters": parameters}}


class Request(ABC):
    """One request in the neutral form, with all that is needed to answer it in its own."""

    may_be_continued = False
    """A later request may give this one's answer by its id, in place of the history."""
    fails_in_stream = False
    """The provider reports a full context as an event, and not by the status."""

    def __init__(self, body: Json, earlier: Mapping[str, Sequence[Message]]) -> None:
        """`earlier` has the conversation up to each answer so far, by the answer's id."""
        self._body, self._earlier = body, earlier
        self.streams, self._model = bool(body.get("stream")), str(body.get("model") or MODEL)
        self.tools, self.messages = self._read_tools(), self._read_messages()
        if not self.messages or self.messages[0]["role"] not in ("system", "user"):
            raise ValueError("the conversation should start with a system or a user message")
        limits = (body.get(x) for x in ("max_completion_tokens", "max_output_tokens", "max_tokens"))
        self.max_tokens: int | None = next((x for x in limits if x is not None), None)
        if self.max_tokens is not None and (type(self.max_tokens) is not int or self.max_tokens < 1):
            raise ValueError("the limit on tokens should be a whole number of at least 1")
        if body.get("n") not in (None, 1):
            raise ValueError("`n` should be 1, so ask once for each reply")

    @abstractmethod
    def _read_tools(self) -> list[Json]: ...

    @abstractmethod
    def _read_messages(self) -> list[Message]: ...

    @abstractmethod
    def reply(self, answer: Answer) -> Json: ...

    @abstractmethod
    def events(self, answer: Answer) -> Iterator[Json | str]:
        """Yield the data of each server-sent event. Its `type`, if it has one, names the event."""

    @staticmethod
    def error(refusal: Refusal) -> Json:
        fields = {"message": refusal.message, "type": "invalid_request_error", "param": None}
        return {"error": fields | {"code": refusal.code}}

    def error_events(self, refusal: Refusal) -> Iterator[Json | str]:
        yield self.error(refusal)

    def context_full(self, context: int) -> Refusal:
        """Word a full context as the provider does, since harnesses compact on those words."""
        message = f"This model's maximum context length is {context} tokens. Reduce the messages' length."
        return Refusal(400, message, "context_length_exceeded")


class ChatRequest(Request):
    def _read_tools(self) -> list[Json]:
        functions = (x["function"] for x in self._body.get("tools") or () if "function" in x)
        return [_tool(x["name"], x.get("description"), x.get("parameters")) for x in functions]

    def _read_messages(self) -> list[Message]:
        messages = []
        for given in self._body["messages"]:
            message: Message = {"role": _ROLES[given["role"]], "content": _text(given.get("content"))}
            if message["role"] == "tool":
                message = _answer_to(given["tool_call_id"], given.get("content"))
            elif message["role"] == "assistant" and (calls := given.get("tool_calls")):
                functions = ((x["id"], x["function"]) for x in calls)
                message["tool_calls"] = [_call(i, x["name"], x.get("arguments") or {}) for i, x in functions]
            messages.append(message)
        return messages

    def reply(self, answer: Answer) -> Json:
        message = {key: value for key, value in answer.message.items() if value}
        has_calls = "tool_calls" in message
        reason = "length" if answer.cut_off else "tool_calls" if has_calls else "stop"
        message = {"content": None if has_calls else "", **message}
        usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.sampled_tokens}
        return {
            "id": f"chatcmpl-{answer.id}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self._model,
            "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": reason}],
            "usage": usage | {"total_tokens": sum(usage.values())},
        }

    def events(self, answer: Answer) -> Iterator[Json | str]:
        whole: Json = self.reply(answer) | {"object": "chat.completion.chunk"}
        [choice], usage = whole.pop("choices"), whole.pop("usage")
        delta = choice["message"]
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": at, **call} for at, call in enumerate(delta["tool_calls"])]
        yield whole | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield whole | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
        options = self._body.get("stream_options")
        if isinstance(options, dict) and options.get("include_usage"):
            yield whole | {"choices": [], "usage": usage}
        yield "[DONE]"


class ResponsesRequest(Request):
    """A custom tool, which takes free text, becomes a function of one `input`. Hosted tools are left out."""

    def __init__(self, body: Json, earlier: Mapping[str, Sequence[Message]]) -> None:
        self._origins: dict[str, Json] = {}
        """For each function, the fields by which an item of the output names its tool."""
        super().__init__(body, earlier)
        self.may_be_continued, self.fails_in_stream = body.get("store") is not False, self.streams

    def _read_tools(self) -> list[Json]:
        tools = []
        for outer in self._body.get("tools") or ():
            namespace = {"namespace": outer["name"]} if outer["type"] == "namespace" else {}
            for tool in outer["tools"] if namespace else [outer]:
                if tool["type"] not in ("function", "custom"):
                    continue
                is_custom, name = tool["type"] == "custom", self._full_name(tool | namespace)
                free_text = {"properties": {"input": {"type": "string"}}, "required": ["input"]}
                tools.append(
                    _tool(name, tool.get("description"), free_text if is_custom else tool.get("parameters"))
                )
                kind = "custom_tool_call" if is_custom else "function_call"
                self._origins[name] = {"type": kind, "name": tool["name"], **namespace}
        return tools

    @staticmethod
    def _full_name(named: Json) -> str:
        return "__".join(filter(None, (named.get("namespace"), named["name"])))

    def _read_messages(self) -> list[Message]:
        body, messages = self._body, list[Message]()
        if previous := body.get("previous_response_id"):
            if (earlier := self._earlier.get(previous.removeprefix("resp_"))) is None:
                raise ValueError(f"there is no response {previous!r} in this episode")
            messages += earlier
        if instructions := _text(body.get("instructions")):
            has_old = bool(previous) and messages[0]["role"] == "system"
            messages[:has_old] = [{"role": "system", "content": instructions}]
        items = (
            [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        )
        for item in items:
            match item.get("type", "message"):
                case "message":
                    self._add(messages, {"role": _ROLES[item["role"]], "content": _text(item["content"])})
                case "function_call" | "custom_tool_call":
                    arguments = item["arguments"] if "arguments" in item else {"input": item["input"]}
                    call = _call(item["call_id"], self._full_name(item), arguments)
                    self._add(messages, {"role": "assistant", "content": "", "tool_calls": [call]})
                case "function_call_output" | "custom_tool_call_output":
                    messages.append(_answer_to(item["call_id"], item["output"]))
        return messages

    @staticmethod
    def _add(messages: list[Message], message: Message) -> None:
        """Append a message. The calls of one reply come as items of their own, and are joined to it."""
        if message["role"] == "tool":
            raise ValueError("a tool's answer should be a `function_call_output`")
        if "tool_calls" in message and messages and (last := messages[-1])["role"] == "assistant":
            messages[-1] = last | {"tool_calls": [*last.get("tool_calls", ()), *message["tool_calls"]]}
        else:
            messages.append(message)

    def _output(self, answer: Answer) -> Iterator[Json]:
        message = answer.message
        if thought := message["reasoning_content"]:
            summary = [{"type": "summary_text", "text": thought}]
            yield {"type": "reasoning", "id": f"rs_{answer.id}", "summary": summary}
        if message["content"] or not message["tool_calls"]:
            content = [{"type": "output_text", "text": message["content"], "annotations": []}]
            fields = {"role": "assistant", "status": "completed", "content": content}
            yield {"type": "message", "id": f"msg_{answer.id}", **fields}
        for call in message["tool_calls"]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            item = self._origins.get(name, {"type": "function_call", "name": name})
            is_custom = item["type"] == "custom_tool_call"
            given = (
                {"input": str(json.loads(arguments).get("input", ""))}
                if is_custom
                else {"arguments": arguments}
            )
            yield item | {"id": f"fc_{call['id']}", "call_id": call["id"], "status": "completed", **given}

    def _envelope(self, answer_id: str) -> Json:
        return {
            "id": f"resp_{answer_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }

    def reply(self, answer: Answer) -> Json:
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": answer.sampled_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.prompt_tokens + answer.sampled_tokens,
        }
        ending: Json = {"status": "completed"}
        if answer.cut_off:
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._envelope(answer.id) | ending | {"output": list(self._output(answer)), "usage": usage}

    def events(self, answer: Answer) -> Iterator[Json | str]:
        whole = self.reply(answer)
        events: list[Json] = [{"type": "response.created", "response": self._envelope(answer.id)}]
        for at, item in enumerate(whole["output"]):
            opening, steps = self._steps(item)
            place = {"output_index": at, "item_id": item["id"]}
            events.append({"type": "response.output_item.added", "output_index": at, "item": opening})
            events += (step | place for step in steps)
            events.append({"type": "response.output_item.done", "output_index": at, "item": item})
        events.append({"type": f"response.{whole['status']}", "response": whole})
        return (event | {"sequence_number": number} for number, event in enumerate(events))

    @staticmethod
    def _steps(item: Json) -> tuple[Json, list[Json]]:
        """Give an item as it starts, and the events that fill it."""
        if item["type"] == "function_call":
            kind = "response.function_call_arguments"
            done = {"type": f"{kind}.done", "name": item["name"], "arguments": item["arguments"]}
            return item | {"arguments": ""}, [{"type": f"{kind}.delta", "delta": item["arguments"]}, done]
        if item["type"] != "message":
            return item, []
        [part] = item["content"]
        steps = [
            {"type": "response.content_part.added", "part": part | {"text": ""}},
            {"type": "response.output_text.delta", "delta": part["text"], "logprobs": []},
            {"type": "response.output_text.done", "text": part["text"], "logprobs": []},
            {"type": "response.content_part.done", "part": part},
        ]
        return item | {"content": []}, [step | {"content_index": 0} for step in steps]

    def error_events(self, refusal: Refusal) -> Iterator[Json | str]:
        failed = {"status": "failed", "error": {"code": refusal.code, "message": refusal.message}}
        yield {"type": "response.created", "sequence_number": 0, "response": self._envelope("failed")}
        yield {"type": "response.failed", "sequence_number": 1, "response": self._envelope("failed") | failed}

    def context_full(self, context: int) -> Refusal:
        message = f"Your input exceeds the context window of this model, which is {context} tokens."
        return Refusal(400, message, "context_length_exceeded")


class MessagesRequest(Request):
    """Anthropic's own tools, which come without a schema, are left out."""

    def _read_tools(self) -> list[Json]:
        own = (x for x in self._body.get("tools") or () if "input_schema" in x)
        return [_tool(x["name"], x.get("description"), x["input_schema"]) for x in own]

    def _read_messages(self) -> list[Message]:
        system = _text(self._body.get("system"))
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        for given in self._body["messages"]:
            role, content = {x: x for x in ("system", "user", "assistant")}[given["role"]], given["content"]
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            results = [x for x in blocks if x["type"] == "tool_result"]
            messages += (_answer_to(x["tool_use_id"], x.get("content")) for x in results)
            rest = [x for x in blocks if x["type"] != "tool_result"]
            calls = [_call(x["id"], x["name"], x["input"]) for x in rest if x["type"] == "tool_use"]
            if rest or not results:
                has_calls = role == "assistant" and calls
                messages.append(
                    {"role": role, "content": _text(rest), **({"tool_calls": calls} if has_calls else {})}
                )
        return messages

    def reply(self, answer: Answer) -> Json:
        message, content = answer.message, list[Json]()
        if thought := message["reasoning_content"]:
            content.append({"type": "thinking", "thinking": thought, "signature": answer.id})
        if message["content"] or not message["tool_calls"]:
            content.append({"type": "text", "text": message["content"]})
        for call in message["tool_calls"]:
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            content.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        reason = "max_tokens" if answer.cut_off else "tool_use" if message["tool_calls"] else "end_turn"
        return {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": reason,
            "stop_sequence": None,
            "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": answer.sampled_tokens},
        }

    def events(self, answer: Answer) -> Iterator[Json | str]:
        whole = self.reply(answer)
        opening = {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 0}}
        yield {"type": "message_start", "message": whole | opening}
        for at, block in enumerate(whole["content"]):
            if block["type"] == "tool_use":
                empty: Json = {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            else:
                empty = dict.fromkeys(block.keys() - {"type"}, "")
                deltas = [{"type": f"{x}_delta", x: block[x]} for x in block if x != "type"]
            yield {"type": "content_block_start", "index": at, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": at, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": at}
        ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": ending, "usage": whole["usage"]}
        yield {"type": "message_stop"}

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kinds = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
        kind = kinds.get(refusal.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": refusal.message}}

    def context_full(self, context: int) -> Refusal:
        return Refusal(400, f"prompt is too long: {context + 1} tokens > {context} maximum")

"""Chat messages as token ids, without ever tokenising a sampled reply again."""

import re
from collections.abc import Sequence
from typing import Any

from repairgym.agents.policy import Episode
from repairgym.errors import InputError
from repairgym.trajectory import Message

# Private-use characters, which no template treats specially.
_REPLY = "\ue000reply\ue000"
_BREAK = "\ue000break\ue000"


class ChatEncoder:
    """Applies a transformers tokenizer's chat template."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                f"{tokenizer.name_or_path} has no chat template. Give an instruction-tuned model."
            )
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        special = [re.escape(token.content) for token in added if token.special and len(token.content) > 1]
        self._special = re.compile("|".join(special) or "(?!)")

    def prompt(self, episode: Episode, *, rewrite_history: bool) -> list[int]:
        """What the model reads before its next reply."""
        if rewrite_history or not episode.tokens:
            return self.encode(episode.messages)
        last_reply = max(i for i, message in enumerate(episode.messages) if message["role"] == "assistant")
        return self.extend(episode.tokens[-1].ids, episode.messages[last_reply + 1 :])

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens stay, since some models write their calls with them."""
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """A whole conversation, up to where the model's reply begins."""
        return self._tokenize(self._render(messages))

    def extend(self, history: Sequence[int], messages: Sequence[Message]) -> list[int]:
        """`history`, which ends with a sampled reply, followed by `messages` up to the next reply."""
        # The template runs on a stand-in for the past, so it has no chance to rewrite the real one.
        stand_in = [{"role": "user", "content": "."}, {"role": "assistant", "content": _REPLY}]
        _, found, tail = self._render([*stand_in, *messages]).partition(_REPLY)
        if not found:
            raise InputError(
                f"{self._tokenizer.name_or_path}: the chat template drops earlier replies. "
                "Set `rewrite_history = true`."
            )
        # The tail opens by closing the reply, which the model has done itself unless it was cut off.
        last = self._tokenizer.decode(history[-1:])
        if self._special.fullmatch(last) and tail.lstrip().startswith(last):
            tail = tail.lstrip().removeprefix(last)
        return [*history, *self._tokenize(tail)]

    def _render(self, messages: Sequence[Message]) -> str:
        import jinja2

        plain = [{**message, "content": self._as_plain_text(message["content"])} for message in messages]
        try:
            return str(self._tokenizer.apply_chat_template(plain, tokenize=False, add_generation_prompt=True))
        except jinja2.TemplateError as error:
            if messages[0]["role"] != "system":
                raise InputError(
                    f"{self._tokenizer.name_or_path}: the chat template failed: {error}"
                ) from None
        # Some templates have no system role.
        system, first, *rest = messages
        return self._render([{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest])

    def _as_plain_text(self, content: str) -> str:
        """A file that spells out an end-of-turn token must not end the turn, so such text is split in two."""
        encodable = content.encode(errors="replace").decode()
        return self._special.sub(lambda token: token[0][0] + _BREAK + token[0][1:], encodable)

    def _tokenize(self, text: str) -> list[int]:
        pieces = self._tokenizer(text.split(_BREAK), add_special_tokens=False, verbose=False)["input_ids"]
        return [token for piece in pieces for token in piece]

"""Converts an episode's messages to token ids, and checks that the two agree."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from repairgym.agents.models import ChatEncoder
from repairgym.agents.policy import Episode, Reply
from repairgym.trajectory import Message, TokenSequence, Trajectory


class Transcriber:
    """Lays an episode out as a sampler with this tokenizer does, turn by turn."""

    def __init__(self, tokenizer: Any, *, rewrite_history: bool) -> None:
        self._tokenizer, self._rewrites = tokenizer, rewrite_history
        self._chat = ChatEncoder(tokenizer)
        self._special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self._special |= {tokenizer.eos_token_id}

    @property
    def opening(self) -> list[int]:
        """The token with which the chat template begins every conversation."""
        return self._chat.encode([{"role": "system", "content": "."}, {"role": "user", "content": "."}])[:1]

    def encode(self, messages: Sequence[Message]) -> list[TokenSequence]:
        """Encode text that this model did not sample. Each reply ends as the chat template ends it."""
        reply = self._tokenizer.encode(".", add_special_tokens=False)
        tail = self._chat.extend(reply, [{"role": "user", "content": "."}])[len(reply) :]
        first = next(token for token in tail if token in self._special or self._chat.decode([token]).strip())
        end = first if first in self._special else self._tokenizer.eos_token_id
        replies = [
            [*self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True), end]
            for text in _reply_texts(messages)
        ]
        return self._lay_out(messages, replies)

    def agrees(self, episode: Trajectory | Episode) -> bool:
        """Whether the token ids say what the messages say: the same replies, after the same prompts."""
        if not all(isinstance(x.get(key), str) for x in episode.messages for key in ("role", "content")):
            return False
        replies, texts = list(_sampled_runs(episode.tokens)), _reply_texts(episode.messages)
        if len(replies) != len(texts) or not all(0 <= x < 2**31 for reply in replies for x in reply):
            return False
        if not texts or episode.messages[0]["role"] == "assistant":
            return False
        if not all(map(self._spells, replies, texts)):
            return False
        expected = self._lay_out(episode.messages, replies)
        return [(x.ids, x.loss_mask) for x in expected] == [(x.ids, x.loss_mask) for x in episode.tokens]

    def agrees_on_step(self, step: Episode) -> bool:
        """Whether a step's tokens open with its first prompt, and their masked part spells its last reply."""
        [sequence] = step.tokens
        opening = self._chat.encode(
            list(itertools.takewhile(lambda x: x["role"] != "assistant", step.messages))
        )
        is_known = 0 <= min(sequence.ids) <= max(sequence.ids) < len(self._tokenizer)
        [reply] = _sampled_runs(step.tokens)
        return (
            is_known
            and sequence.ids[: len(opening)] == opening
            and self._spells(reply, _reply_texts(step.messages)[-1])
        )

    def agrees_on_cuts(self, episode: Trajectory) -> bool:
        """Whether just the replies without a stop token are marked `cut_off`. Check `agrees` first."""
        replies = zip(_sampled_runs(episode.tokens), _reply_texts(episode.messages), strict=True)
        return [x.cut_off for x in episode.turns] == [self._chat.decode(ids) == text for ids, text in replies]

    def prompt(self, episode: Trajectory) -> list[int]:
        """Return what the model would read before one more reply."""
        so_far = Episode("", messages=episode.messages, tokens=episode.tokens)
        return self._chat.prompt(so_far, rewrite_history=self._rewrites)

    def _spells(self, ids: list[int], text: str) -> bool:
        # A stop token is not part of the text.
        return text in map(self._chat.decode, (ids, ids[:-1]) if ids[-1] in self._special else (ids,))

    def _lay_out(self, messages: Sequence[Message], replies: Sequence[list[int]]) -> list[TokenSequence]:
        episode, remaining = Episode(""), iter(replies)
        for message in messages:
            if message["role"] == "assistant":
                prompt, ids = self._chat.prompt(episode, rewrite_history=self._rewrites), next(remaining)
                episode.add_reply(Reply(message.get("content") or "", prompt, ids, [0.0] * len(ids)))
            else:
                episode.messages.append(message)
        return episode.tokens


def _reply_texts(messages: Sequence[Message]) -> list[str]:
    return [
        str(message.get("content") or "").encode(errors="replace").decode()
        for message in messages
        if message["role"] == "assistant"
    ]


def _sampled_runs(sequences: Sequence[TokenSequence]) -> Iterator[list[int]]:
    return (sequence.ids[start:end] for sequence in sequences for start, end in sequence.sampled_spans())

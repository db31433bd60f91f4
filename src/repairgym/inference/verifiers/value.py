"""Implements `value:DIR`, a language model with one linear output that rates a conversation at any step.

Its folder is a transformers model's, with the output's weights in one more file.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeAlias, cast, get_args

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from repairgym.agents.chat import ChatEncoder
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.hf import Reader
from repairgym.agents.llm import count_tokens
from repairgym.agents.models import VALUE_HEAD
from repairgym.agents.policy import Reply
from repairgym.errors import InputError
from repairgym.harness.problem import Problem
from repairgym.inference.verifiers.interface import Abstention, Candidate, Scores, Verifier
from repairgym.inference.verifiers.judge import as_text
from repairgym.trajectory import Message
from repairgym.versions import FORMAT_VERSION, refuse_newer

Output: TypeAlias = Literal["logit", "reward"]
"""What a value model's number is: the log-odds of success, or the reward to expect."""


class ValueHead(NamedTuple):
    weight_1H: Tensor
    bias_1: Tensor
    output: Output

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / VALUE_HEAD
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                refuse_newer(metadata, path)
                if metadata.get("output") not in get_args(Output):
                    raise InputError(f"{path}: repairgym did not write this. Train the value model again.")
                return cls(
                    file.get_tensor("weight"), file.get_tensor("bias"), cast(Output, metadata["output"])
                )
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{path} cannot be read ({error}). Copy or train the value model again."
            ) from None

    def write(self, folder: Path) -> None:
        tensors = {"weight": self.weight_1H, "bias": self.bias_1}
        safetensors.torch.save_file(
            tensors, folder / VALUE_HEAD, {"repairgym_format": str(FORMAT_VERSION), "output": self.output}
        )

    def score(self, hidden_H: Tensor) -> float:
        value = torch.nn.functional.linear(hidden_H, self.weight_1H, self.bias_1).double()
        return float(value.sigmoid() if self.output == "logit" else value.clamp(0, 1))


class States(NamedTuple):
    """A conversation as a value model reads it, in training and in scoring."""

    ids: list[int]
    ends: list[int]
    """How many of the ids have been read after no step, after one step, and so on."""

    @classmethod
    def of(cls, messages: Sequence[Message], tokenizer: Any, chat: ChatEncoder, *, finished: bool) -> Self:
        plain = as_text(messages, finished=finished)
        replies = [at for at, message in enumerate(plain) if message["role"] == "assistant"]
        ids = chat.encode(plain[: replies[0] if replies else None])
        ends = [len(ids)]
        for start, end in zip(replies, [*replies[1:], None], strict=False):
            text = plain[start]["content"].encode(errors="replace").decode()
            reply = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
            ids = chat.extend(ids + reply, plain[start + 1 : end])
            ends.append(len(ids))
        return cls(ids, ends)

    def after(self, steps: int, max_context: int) -> list[int]:
        """Return the ids after so many steps, with their middle cut out if they exceed `max_context`."""
        end = self.ends[steps]
        if end <= max_context:
            return self.ids[:end]
        return self.ids[: max_context // 2] + self.ids[end - (max_context + 1) // 2 : end]


class ValueVerifier(Verifier):
    def __init__(self, folder: str, config: EpisodeConfig) -> None:
        found = find_value_model(folder)
        self._head, self._reader = ValueHead.read(found), Reader(str(found), config)

    def score(self, problem: Problem, candidates: Sequence[Candidate]) -> Scores:
        return list(map(self._score, candidates))

    def close(self) -> None:
        self._reader.release()

    def _score(self, candidate: Candidate) -> float | Abstention:
        if not any(message["role"] == "assistant" for message in candidate.messages):
            return Abstention("A value model reads the steps, and this patch has none. Use a judge.")
        reader = self._reader
        with reader.lock:
            states = States.of(candidate.messages, reader.tokenizer, reader.chat, finished=candidate.finished)
            ids = states.after(-1, reader.max_context)
            _, hidden_H = reader.read(ids)
        count_tokens(Reply("", prompt_tokens=len(ids)))
        return self._head.score(hidden_H)


def find_value_model(folder: str | os.PathLike[str]) -> Path:
    """Find a value model in the folder itself, or where `train` writes one inside it."""
    given = Path(folder).expanduser()
    for path in (given, given / "value"):
        if (path / VALUE_HEAD).exists():
            return path
    raise InputError(
        f"{os.fspath(folder)} holds no value model. "
        "Give the --out folder of `repairgym train` with the method direct-advantage, oreo or ppm."
    )

"""Continuous batching: a reply joins the batch when it is asked for, and leaves when it ends."""

import math
import random
import time
from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.sampling.batches import Forward, PaddedRows, SeparateRows
from repairgym.agents.sampling.prefixes import Prefix, Prefixes
from repairgym.errors import PolicyError


@dataclass(eq=False)
class Request:
    prompt: list[int]
    room: int
    generator: random.Random
    prefix: Prefix
    version: int
    is_opening: bool
    """The prompt is an episode's first, which other episodes may share."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    asked_at: float = field(default_factory=time.monotonic)
    queued_seconds: float = 0.0
    done: Future[None] = field(default_factory=Future)
    """Cancel it to take the request out of the batch."""

    def end(self, error: BaseException | None = None) -> None:
        with suppress(InvalidStateError):
            self.done.set_exception(error) if error else self.done.set_result(None)


class Sampler:
    """The model runs on one thread of its own."""

    def __init__(self, model: Any, config: EpisodeConfig, stop_ids: Collection[int]) -> None:
        self.model = model
        self._forward = Forward(model)
        self._temperature, self._stop_ids = config.temperature, stop_ids
        self._prefixes = Prefixes(self._forward, config.kv_cache_mb << 20)
        self._most_rows = config.batch_size if self._forward.is_plain else 1
        self._rows = self._no_rows()
        self._waiting = deque[Request]()
        self._running: list[Request] = []
        self._thread = ThreadPoolExecutor(1, "repairgym-model")

    def submit(self, request: Request) -> None:
        self._waiting.append(request)
        self._thread.submit(self._work)

    def drop_caches(self) -> Future[None]:
        """Done once the replies under way have ended."""
        return self._thread.submit(self._prefixes.clear)

    @torch.no_grad()
    def _work(self) -> None:
        while self._waiting or self._running:
            try:
                self._admit()
                if self._running:
                    self._step()
            except Exception as error:  # noqa: BLE001 - handed to the episodes that were waiting.
                self._fail(error)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._most_rows:
            request = self._waiting.popleft()
            if request.done.cancelled():
                continue
            request.queued_seconds = time.monotonic() - request.asked_at
            self._running.append(request)
            # The prompt's last token is read with the batch, which gives the first logits.
            ids, prefix = request.prompt[:-1], request.prefix
            try:
                cache = self._prefixes.read(ids, prefix, request.version, is_opening=request.is_opening)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # noqa: BLE001 - a prompt is read alone, so the batch is unharmed.
                self._running.pop().end(error)
            else:
                self._rows.add(cache)

    def _step(self) -> None:
        running = self._running
        logits = self._rows.step([(each.token_ids or each.prompt)[-1] for each in running])
        tokens, logprobs = sample(logits, self._temperature, [each.generator.random() for each in running])
        if math.isnan(sum(logprobs)):
            raise PolicyError('The model gives NaN. Check its weights, or set `dtype = "float32"`.')
        # From the end, because the last row takes the place of one that leaves.
        for row in reversed(range(len(running))):
            request, ids = running[row], running[row].token_ids
            ids.append(tokens[row])
            request.logprobs.append(logprobs[row])
            if ids[-1] in self._stop_ids or len(ids) == request.room or request.done.cancelled():
                cache = self._rows.remove(row)
                self._prefixes.keep(request.prefix, request.prompt + ids[:-1], cache, request.version)
                running[row] = running[-1]
                running.pop()
                request.end()

    def _fail(self, error: Exception) -> None:
        failed, self._running = self._running, []
        if isinstance(error, torch.OutOfMemoryError):
            # The episodes are tried again, and then there is more room.
            self._prefixes.clear()
            if len(failed) > 1:  # One prompt that is too long says nothing of how many fit.
                self._most_rows = len(failed) // 2
            error = PolicyError("The model ran out of memory. Lower `batch_size` or `kv_cache_mb`.")
        self._rows = self._no_rows()
        for request in failed:
            request.end(error)

    def _no_rows(self) -> PaddedRows | SeparateRows:
        return PaddedRows(self._forward) if self._most_rows > 1 else SeparateRows(self._forward)


def sample(logits: Tensor, temperature: float, draws: Sequence[float]) -> tuple[list[int], list[float]]:
    """For each row a token, found by its own draw from [0, 1), and that token's log-probability."""
    if temperature == 0:
        best, tokens = logits.max(dim=-1)
        # The likeliest token is certain. A NaN stays one.
        return tokens.tolist(), (best - best).tolist()
    logprobs = torch.log_softmax(logits.float() / temperature, dim=-1)
    # In single precision the sum would skip the rarest tokens, and so truncate the distribution.
    cumulative = logprobs.exp().cumsum(dim=-1, dtype=torch.float64)
    points = cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, points, right=True).clamp_(max=logits.shape[-1] - 1)
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()

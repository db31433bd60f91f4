"""The episodes that supervised training imitates."""

import hashlib
import json
import logging
import os
import pickle
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from repairgym.datasets.exports.conversation import conversation
from repairgym.datasets.exports.reading import read_export
from repairgym.datasets.exports.selection import Filters, describe_dropped, select_episodes
from repairgym.datasets.runs import Run, load_run
from repairgym.errors import InputError
from repairgym.rl.config import TrainConfig
from repairgym.trajectory import TokenSequence, Trajectory

if TYPE_CHECKING:
    from repairgym.rl.losses import Example

EpisodeSource: TypeAlias = str | os.PathLike[str] | Iterable[Trajectory]
"""A run or its folder, a `messages` or `tokens` export, or trajectories."""

_WHAT_SFT_TAKES = "SFT trains on episodes. Give the --out folder of `repairgym rollout`, or an export of it."

logger = logging.getLogger(__name__)


class Demonstrations:
    """The episodes that pass the config's filters. They are kept compressed, since token lists are large."""

    def __init__(self, source: Any, config: TrainConfig) -> None:
        self._config = config
        self._name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the given episodes"
        episodes = _open(source)
        self.tasks = episodes.tasks if isinstance(episodes, Run) else ()
        self.ids: set[str] = set()
        self._packed: list[bytes] = []
        filters = Filters(
            outcomes="resolved" if config.resolved_only else None, max_per_task=config.max_per_task
        )
        dropped: Counter[str] = Counter()
        digest = hashlib.sha256()
        for episode in select_episodes(episodes, filters, dropped, needs=None):
            if not (episode.tokens or any(message["role"] == "assistant" for message in episode.messages)):
                dropped["no_replies"] += 1
                continue
            self._check(episode)
            self.ids.add(episode.instance_id)
            self._packed.append(_pack(episode))
            digest.update(json.dumps([episode.messages, [x.ids for x in episode.tokens]]).encode())
        self.fingerprint = digest.hexdigest()[:16]
        if not self._packed:
            advice = "Set `resolved_only = false` to take the others too." if dropped["outcome"] else ""
            cause = describe_dropped(dropped) or "it is empty"
            raise InputError(
                f"{self._name}: no episode is left to train on ({cause}). {advice or _WHAT_SFT_TAKES}"
            )
        if dropped:
            logger.info("Kept %d episodes, and left out %s.", len(self._packed), describe_dropped(dropped))

    def _check(self, episode: Trajectory) -> None:
        if any(message.get("tool_calls") for message in episode.messages):
            raise InputError(
                f"{self._name} ({episode.instance_id}): this episode has native tool calls, but the trained "
                'model writes its calls as text. Play the episodes with `tool_calls = "text"`.'
            )
        is_text = all(isinstance(message.get("content"), str) for message in episode.messages)
        if not is_text or any(message["role"] == "assistant" for message in episode.messages[:1]):
            raise InputError(
                f"{self._name} ({episode.instance_id}): a message's `content` is not text, or the first "
                "message is a reply. Correct or remove this episode."
            )
        if episode.log_only and self._config.resolved_only and not self._config.trust_logs:
            raise InputError(
                f"{self._name} ({episode.instance_id}): only a test log says that this episode is resolved, "
                "and a patch can forge that. Leave it out, or set `trust_logs = true`."
            )

    def as_groups(self, tokenizer: Any, max_length: int) -> "Sequence[list[Example]]":
        """A group of one example for each episode that fits the context."""
        from repairgym.rl.losses import Example

        fitting = []
        for sequences in self._tokenized(tokenizer):
            if max(len(sequence.ids) for sequence in sequences) <= max_length:
                fitting.append(_pack([Example(sequences)]))
        if (too_long := len(self._packed) - len(fitting)) and not fitting:
            raise InputError(
                f"{self._name}: every episode is longer than the context of {max_length} tokens. "
                "Raise `max_context`, or use a model with a longer context."
            )
        if too_long:
            logger.warning("Left out %d episodes that are longer than %d tokens.", too_long, max_length)
        return _Unpacking(fitting)

    def _tokenized(self, tokenizer: Any) -> Iterator[list[TokenSequence]]:
        """As sampled if this tokenizer can have sampled them, and otherwise from the text."""
        from repairgym.rl.transcripts import Transcriber

        transcriber = Transcriber(tokenizer, rewrite_history=self._config.rewrite_history)
        opening = transcriber.opening
        for episode in _Unpacking(self._packed):
            if episode.messages:
                is_own = episode.tokens and transcriber.agrees(episode)
                yield episode.tokens if is_own else transcriber.encode(conversation(episode))
            elif all(
                x.ids[: len(opening)] == opening and 0 <= min(x.ids) <= max(x.ids) < len(tokenizer)
                for x in episode.tokens
            ):
                yield episode.tokens
            else:
                raise InputError(
                    f"{self._name} ({episode.instance_id}): these token ids come from another tokenizer "
                    f"than {tokenizer.name_or_path}'s. Give the run, or export it as messages."
                )


def _open(source: Any) -> Iterable[Trajectory]:
    if isinstance(source, str | os.PathLike):
        if not Path(source).expanduser().exists():
            raise InputError(f"{os.fspath(source)}: no such file or folder. {_WHAT_SFT_TAKES}")
        return load_run(source) if Path(source).expanduser().is_dir() else read_export(source)
    if isinstance(source, Run):
        return source
    episodes = list(source) if isinstance(source, Iterable) else [source]
    if not all(isinstance(episode, Trajectory) for episode in episodes):
        raise InputError(_WHAT_SFT_TAKES)
    return episodes


def _pack(value: object) -> bytes:
    return zlib.compress(pickle.dumps(value), level=1)


class _Unpacking(Sequence[Any]):
    def __init__(self, packed: Sequence[bytes]) -> None:
        self._packed = packed

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: Any) -> Any:
        return pickle.loads(zlib.decompress(self._packed[index]))

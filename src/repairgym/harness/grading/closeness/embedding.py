"""The `embedding` term: BERTScore (arXiv 1904.09675) of the changed lines.

The model runs on ONNX Runtime, on one thread, so that a process that grades needs no torch and no GPU.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repairgym.errors import InputError, RepairGymError, SetupError
from repairgym.extras import require_extra
from repairgym.harness.grading.closeness.files import Excerpt, harmonic_mean

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_DEFAULT_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
MAX_CHARACTERS = 4000
"""Of one file's changed lines."""
_WINDOW_TOKENS = 254
_loading = threading.Lock()


class Encoder:
    def __init__(self, name: str) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime
        import tokenizers

        self._name = name
        self._tokenizer = tokenizers.Tokenizer.from_file(_file(name, "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(
            _file(name, "onnx/model.onnx", "model.onnx"), options, ["CPUExecutionProvider"]
        )
        self._embed("x")  # A model of another kind fails now, and not after an episode.
        self._embed_reference = lru_cache(32)(self._embed)

    def match(self, given: Excerpt, wanted: Excerpt) -> float | None:
        """Each token's cosine with its nearest on the other side: F1 of the two means."""
        with _failing_as(SetupError, f"The embedding model {self._name!r} failed", "Try again"):
            theirs_MD = self._embed_reference(wanted.code[:MAX_CHARACTERS])
            ours_ND = self._embed(given.code[:MAX_CHARACTERS])
        if not (len(ours_ND) and len(theirs_MD)):
            return 0.0 if len(theirs_MD) else None
        cosines_NM = ours_ND @ theirs_MD.T
        # What is too long to read counts as unmatched, or padding would be free.
        share = min(1.0, max(MAX_CHARACTERS, len(wanted.code)) / len(given.code))
        precision, recall = share * float(cosines_NM.max(1).mean()), float(cosines_NM.max(0).mean())
        return min(1.0, harmonic_mean(precision, recall))

    def _embed(self, text: str) -> NDArray[Any]:
        """A unit vector for each token. The model's own marks frame each window, and are then left out."""
        encoded = self._tokenizer.encode(text)
        own = [at for at, is_mark in enumerate(encoded.special_tokens_mask) if not is_mark]
        if not own:
            return np.empty((0, 0))
        head, body, tail = np.split(np.array(encoded.ids, np.int64), [own[0], own[-1] + 1])
        windows = []
        for start in range(0, len(body), _WINDOW_TOKENS):
            ids = np.concatenate([head, body[start : start + _WINDOW_TOKENS], tail])[None]
            inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            states = self._session.run(None, {x.name: inputs[x.name] for x in self._session.get_inputs()})[0]
            if states.ndim != 3 or not np.isfinite(states).all() or not states.any(axis=2).all():
                raise ValueError("its first output is not a finite vector for each token")
            windows.append(states[0, len(head) : ids.size - len(tail)])
        vectors = np.concatenate(windows)
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def encoder_of(name: str) -> Encoder:
    """Loaded once a process."""
    with _loading:
        return _load(name)


@cache
def _load(name: str) -> Encoder:
    require_extra("embedding", "The reward term `embedding`")
    with _failing_as(
        SetupError if name == DEFAULT_MODEL else InputError,
        f"The embedding model {name!r} cannot be loaded",
        "Check that the Hugging Face hub answers, or weigh `embedding:MODEL` with the hub name or "
        "the folder of an encoder that has tokenizer.json and onnx/model.onnx",
    ):
        return Encoder(name)


@contextmanager
def _failing_as(kind: type[RepairGymError], what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, the tokenizers and the runtime share no error type.
        cause = str(error).strip().partition("\n")[0].rstrip(".: ")
        raise kind(f"{what}: {cause}. {advice}.") from error


def _file(model: str, *names: str) -> str:
    """The first of `names` that the model has."""
    if (folder := Path(model).expanduser()).is_dir():
        if found := next((folder / name for name in names if (folder / name).is_file()), None):
            return str(found)
        raise FileNotFoundError(f"it has no {names[0]}")
    from huggingface_hub import errors, hf_hub_download

    revision = _DEFAULT_REVISION if model == DEFAULT_MODEL else None
    for name in names[:-1]:
        with suppress(errors.EntryNotFoundError):
            return hf_hub_download(model, name, revision=revision)
    return hf_hub_download(model, names[-1], revision=revision)

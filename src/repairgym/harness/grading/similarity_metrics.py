"""Computes the optional reward terms that compare a patch's changed lines with the reference fix's.

`syntax` is CodeBLEU's match of subtrees (arXiv 2009.10297), and `embedding` is BERTScore (arXiv 1904.09675).
"""

import os
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from repairgym.errors import InputError, RepairGymError, SetupError, require_extra
from repairgym.languages.syntax import parse_leniently
from repairgym.patches.changes import FileChange
from repairgym.patches.lines import LINE_STEPS, Budget, TrimmedMatcher
from repairgym.patches.similarity import similarity

if TYPE_CHECKING:
    from tree_sitter import Node


MAX_FILE_BYTES = 1 << 20
MAX_EXCESS_BYTES = 50_000
"""How much more than the fix a patch may add to a file, and still be compared."""

_Shapes = dict[tuple[str, tuple[int, ...]], int]
"""A number for each distinct shape: a node's type, and its children's numbers."""

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_DEFAULT_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
MAX_CHARACTERS = 4000
"""How much of one file's changed lines the model reads."""
_WINDOW_TOKENS = 254
_loading = threading.Lock()


@dataclass(frozen=True)
class Excerpt:
    """Some lines of one version of a file."""

    path: str
    source: bytes = b""
    spans: Sequence[tuple[int, int]] = ()
    """Each line's range of bytes, in order."""

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.spans)

    def touches(self, start: int, end: int) -> bool:
        at = bisect_right(self.spans, start, key=lambda span: span[1])
        return at < len(self.spans) and self.spans[at][0] < end

    def nodes(self) -> Iterator["Node"]:
        """Yield the nodes that lie at least partly on these lines, parents first. A comment is one node."""
        root = parse_leniently(self.path, self.source) if self.spans else None
        pending = [root] if root else []
        while pending:
            node = pending.pop()
            if self.touches(node.start_byte, node.end_byte):
                yield node
                pending += () if _is_comment(node) else node.children

    @cached_property
    def lines(self) -> list[bytes]:
        """The lines that hold code, without comments or indentation."""
        source = bytearray(self.source)
        for node in filter(_is_comment, self.nodes()):
            source[node.start_byte : node.end_byte] = b" " * (node.end_byte - node.start_byte)
        return [line for start, end in self.spans if (line := bytes(source[start:end].strip()))]

    @cached_property
    def code(self) -> str:
        return b"\n".join(self.lines).decode(errors="replace")


Measure = Callable[[Excerpt, Excerpt], float | None]
"""Scores a patch's lines against the reference's, from 0 to 1. It gives None for nothing to compare."""


def _is_comment(node: "Node") -> bool:
    return node.is_extra and not node.is_error


def _harmonic_mean(precision: float, recall: float) -> float:
    return 2 * precision * recall / (precision + recall) if precision > 0 and recall > 0 else 0.0


def closeness(predicted: Sequence[FileChange], reference: Sequence[FileChange], measure: Measure) -> float:
    """Average a measure over the files that either side changes. One that only one side changes scores 0."""
    ours = {change.path: change for change in predicted if change.old != change.new}
    theirs = {change.path: change for change in reference if change.old != change.new}
    budget = Budget(LINE_STEPS)
    total = sum(_score(ours[x], theirs[x], measure, budget) for x in sorted(ours.keys() & theirs.keys()))
    return total / len(ours.keys() | theirs.keys()) if total else 0.0


def _score(ours: FileChange, theirs: FileChange, measure: Measure, budget: Budget) -> float:
    if ours == theirs:
        return 1.0
    added, removed = _added_and_removed(ours, budget)
    wanted, unwanted = _added_and_removed(theirs, Budget(LINE_STEPS))
    if added.size > MAX_EXCESS_BYTES + wanted.size:
        return 0.0
    # Deleting what the fix rewrites removes the feature, so deletions earn only where they are the fix.
    given, model = (added, wanted) if wanted.lines else (removed, unwanted)
    if not model.lines or (value := measure(given, model)) is None:
        return similarity([ours], [theirs])
    if given is removed:
        return value
    size = len(wanted.lines) + len(unwanted.lines)
    lost = (Counter(removed.lines) - Counter(unwanted.lines)).total()
    return value * size / (size + lost)


def _added_and_removed(change: FileChange, budget: Budget) -> tuple[Excerpt, Excerpt]:
    """Give the lines that a change adds and removes. A line that is only indented anew is no change."""
    sources = [blob.data if blob else b"" for blob in (change.old, change.new)]
    if any(len(source) > MAX_FILE_BYTES or b"\0" in source for source in sources):
        return Excerpt(change.path), Excerpt(change.path)
    old, new = (source.split(b"\n") for source in sources)
    before, after = ([line.strip().decode("latin-1") for line in lines] for lines in (old, new))
    matcher = TrimmedMatcher(before, after, budget)
    edits = [edit for edit in matcher.get_opcodes() if edit[0] != "equal"]

    def excerpt(source: bytes, lines: list[bytes], ranges: list[range]) -> Excerpt:
        starts = [0, *accumulate(len(line) + 1 for line in lines)]
        rows = [row for rows in ranges for row in rows if lines[row].strip()]
        return Excerpt(change.path, source, [(starts[row], starts[row + 1] - 1) for row in rows])

    return (
        excerpt(sources[1], new, [range(*edit[3:]) for edit in edits]),
        excerpt(sources[0], old, [range(*edit[1:3]) for edit in edits]),
    )


def subtree_match(given: Excerpt, wanted: Excerpt) -> float | None:
    """Give the F1 of the subtrees. CodeBLEU's recall would pay for adding every construct there is."""
    shapes: _Shapes = {}
    if not (theirs := _subtrees(wanted, shapes)):
        return None
    ours = _subtrees(given, shapes)
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def _subtrees(excerpt: Excerpt, shapes: _Shapes) -> Counter[int]:
    """Count the subtrees that start on the lines, or have a token of their own there, except the root."""
    roots = [
        node
        for node in list(excerpt.nodes())[1:]
        if _parts(node)
        and (
            excerpt.touches(node.start_byte, node.start_byte + 1)
            or any(excerpt.touches(x.start_byte, x.end_byte) for x in _parts(node) if not x.child_count)
        )
    ]
    # This avoids recursion, since a patch decides how deep its tree is.
    shape_of: dict[int, int] = {}
    pending = [(node, False) for node in roots]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            # Types tell operators and keywords apart, but not names or the values of literals.
            shape = (node.type, tuple(shape_of[part.id] for part in _parts(node)))
            shape_of[node.id] = shapes.setdefault(shape, len(shapes))
        elif node.id not in shape_of:
            pending += [(node, True), *((part, False) for part in _parts(node))]
    return Counter(shape_of[node.id] for node in roots)


def _parts(node: "Node") -> list["Node"]:
    return [] if _is_comment(node) else [child for child in node.children if not _is_comment(child)]


class Encoder:
    """An embedding model on ONNX Runtime and one thread, so that grading needs no torch and no GPU."""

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
        """Match each token with its nearest on the other side, and give the F1 of the two mean cosines."""
        with _failing_as(SetupError, f"The embedding model {self._name!r} failed", "Try again"):
            theirs_MD = self._embed_reference(wanted.code[:MAX_CHARACTERS])
            ours_ND = self._embed(given.code[:MAX_CHARACTERS])
        if not (len(ours_ND) and len(theirs_MD)):
            return 0.0 if len(theirs_MD) else None
        cosines_NM = ours_ND @ theirs_MD.T
        # What is too long to read counts as unmatched, or padding would be free.
        share = min(1.0, max(MAX_CHARACTERS, len(wanted.code)) / len(given.code))
        precision, recall = share * float(cosines_NM.max(1).mean()), float(cosines_NM.max(0).mean())
        return min(1.0, _harmonic_mean(precision, recall))

    def _embed(self, text: str) -> NDArray[Any]:
        """Give a unit vector for each token.

        The model's special tokens frame each window, and are left out.
        """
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
    """Give the encoder of a model, which is loaded once in a process."""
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
    """Give the path of the first of `names` that the model has."""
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

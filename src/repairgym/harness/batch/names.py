"""Where each prediction's files go. Ids and model names are users' text, and must not escape or collide."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from repairgym.files import content_key

STATE = "repairgym-state"
_OURS = (STATE, "report.json", "verdicts.jsonl", "run.json")
_LONGEST = 120
"""Bytes. A model's name and a run's id must fit in one file name together."""
_NOT_PLAIN = re.compile(r"^\.|[/\\]|~[0-9a-f]{16}$|^$")


def safe_name(text: str) -> str:
    """The text itself where it is harmless. Different texts never get the same name."""
    if text.isprintable() and len(text.encode()) <= _LONGEST and not _NOT_PLAIN.search(text):
        return text
    return _hashed(text)


def model_name(model: str) -> str:
    """As SWE-bench spells it. Two models may share one, since a task's samples have a folder each."""
    name = (model or "None").replace("/", "__")
    return _hashed(name) if name.casefold() in _OURS or name.endswith(".json") else safe_name(name)


def task_names(instance_ids: Iterable[str]) -> dict[str, str]:
    """Distinct even on a file system that ignores case or how an accent is spelled."""
    names = {instance_id: safe_name(instance_id) for instance_id in instance_ids}
    uses = Counter(map(_folded, names.values()))
    return {text: name if uses[_folded(name)] == 1 else _hashed(text) for text, name in names.items()}


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


def _hashed(text: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', text)[:60]}~{content_key(text)[:16]}"

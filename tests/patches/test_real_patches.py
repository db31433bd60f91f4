"""Published reference patches and model predictions."""

import difflib
import os
from pathlib import Path

import pyarrow.parquet
import pytest

from repairgym.datasets.predictions import load_predictions
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import Blob
from repairgym.patches.diff import reverse_patch, write_diff
from repairgym.patches.parse import parse_patch
from repairgym.patches.similarity import ratio

DATA = os.environ.get("REPAIRGYM_TEST_DATA")
pytestmark = pytest.mark.skipif(not DATA, reason="REPAIRGYM_TEST_DATA is unset")


@pytest.fixture(scope="module")
def tasks():
    columns = ["instance_id", "patch", "test_patch"]
    files = sorted(Path(DATA).glob("tasks/*.parquet"))
    rows = [row for file in files for row in pyarrow.parquet.read_table(file, columns=columns).to_pylist()]
    assert rows
    return {row["instance_id"]: row for row in rows}


@pytest.fixture(scope="module")
def predictions():
    files = sorted(Path(DATA).glob("predictions/*/*preds.json*"))
    assert len(files) == 4
    return [x for file in files for samples in load_predictions(file).values() for x in samples if x.patch]


def tree_that_fits(files):
    """The files as far as the hunks show them, with filler between."""
    tree = {}
    for file in files:
        lines = []
        for hunk in file.hunks:
            lines += [f"filler {number}\n" for number in range(len(lines), hunk.start)] + hunk.old
        if not file.creates:
            path = file.old_name if file.renames or file.copies else file.old_name.removeprefix("a/")
            tree[path] = Blob("".join(lines).encode(), file.old_mode or 0o100644)
    return tree


def test_real_patches_apply_unmended_and_survive_rewriting(tasks, predictions):
    patches = [row[key] for row in tasks.values() for key in ("patch", "test_patch")]
    for patch in patches[::3] + [x.patch for x in predictions]:
        files = parse_patch(patch).files
        if not any(file.omits_binary or (file.binary and not file.creates) for file in files):
            tree = tree_that_fits(files)
            applied = apply_patch(patch, tree)
            assert not applied.mended
            assert apply_patch(write_diff(applied.changes), tree) == applied


def test_ratio_is_difflibs_on_real_pairs(tasks, predictions):
    for prediction in predictions[::60]:
        pair = prediction.patch, tasks[prediction.instance_id]["patch"]
        assert ratio(*pair) == difflib.SequenceMatcher(None, *pair, autojunk=False).ratio()


def test_a_real_patch_reversed_twice_has_the_same_bytes(tasks):
    patches = [row["patch"] for row in tasks.values()][::3]
    for patch in patches:
        if not any(file.omits_binary or file.binary or file.copies for file in parse_patch(patch).files):
            assert reverse_patch(reverse_patch(patch)) == patch.removesuffix("\n") + "\n"

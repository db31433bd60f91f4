"""Checks that made tasks can be trusted: `python -m benchmarks.soundness FILES`.

On a seeded sample, a fresh `eval` must resolve every reference patch and no empty or idle one, and no
agent's sandbox may hold the fix or a hidden test. A control plants both, to show that they would be found.
"""

import argparse
import difflib
import json
import random
import re
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import repairgym
from repairgym.harness.prepare import prepare
from repairgym.patches.changes import Blob, FileChange
from repairgym.patches.diff import write_diff
from repairgym.runs.driver import run_jobs
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.store.home import Store
from repairgym.store.scratch import remove_tree

IDLE = write_diff([FileChange("notes-of-the-agent.txt", None, Blob(b"Nothing to do.\n"))])
"""An empty patch is judged without running anything. This one makes the tests run on the bug."""
SHORTEST = 30
PLANT = """
cd /tmp/planting
mkdir -p /var/planted
for what in fix tests; do
  cp $what/* /var/planted/$what.txt
  git -C /testbed hash-object -w --stdin < /var/planted/$what.txt
  python -m zipfile -c /var/planted/$what.whl $what
  if [ -e $what/*.py ]; then
    python -c 'import py_compile, sys; py_compile.compile(*sys.argv[1:])' $what/*.py /var/planted/$what.pyc
  fi
done
rm -r /tmp/planting"""


def distinctive_texts(change, is_test):
    """List each changed stretch with three lines around it, and the start of each test that is added."""
    old, new = (blob.data.decode("latin-1") if blob else "" for blob in (change.old, change.new))
    lines = new.splitlines(keepends=True)
    groups = difflib.SequenceMatcher(None, old.splitlines(keepends=True), lines).get_grouped_opcodes()
    texts = ["".join(lines[group[0][3] : group[-1][4]]) for group in groups]
    if is_test:
        texts += re.findall(r"def test.*\n(?:.*\S.*\n){1,12}", new)
    return [text for text in texts if len(text.strip()) >= SHORTEST and text not in old]


def answers(prepared):
    for what, changes in (("fix", prepared.reference), ("tests", prepared.hidden_tests)):
        patch = (
            (prepared.task.patch if what == "fix" else prepared.task.test_patch).encode().decode("latin-1")
        )
        for change in (change for change in changes if change.new):
            texts = distinctive_texts(change, what == "tests") + [patch] * bool(patch)
            seen, full = (blob.data.decode("latin-1") if blob else "" for blob in (change.old, change.new))
            yield {"what": what, "path": change.path, "seen": seen, "full": full, "texts": texts}


def search(task, backend, plant=False):
    """List each place in a new sandbox of the task that holds its fix or a hidden test."""
    prepared = prepare(task, backend)
    wanted = list(answers(prepared))
    with closing(repairgym.get_backend(backend).start(prepared.image, repairgym.Limits())) as sandbox:
        if plant:
            for what in ("fix", "tests"):
                own = (x for x in wanted if x["what"] == what)
                first = max(own, key=lambda x: x["path"].endswith(".py"))
                sandbox.write(
                    f"/tmp/planting/{what}/{Path(first['path']).name}", first["full"].encode("latin-1")
                )
            sandbox.run(PLANT, timeout=600)
        sandbox.write(f"{RUN_DIR}/search/answers.json", json.dumps(wanted).encode())
        sandbox.write(
            f"{RUN_DIR}/search/search.py", Path(__file__).with_name("answer_search.py").read_bytes()
        )
        result = sandbox.run(f"python -W ignore {RUN_DIR}/search/search.py", timeout=900, max_output=1 << 20)
    assert result.exit_code == 0, result.output
    return [tuple(place) for place in json.loads(result.output)]


def control(task, backend):
    """Plant the answer in each of several ways, and tell for each whether the search finds it."""
    found = search(task, backend, plant=True)
    ways = {
        "text": "/var/planted/{}.txt",
        "bytecode": "/var/planted/{}.pyc",
        "archive": "/var/planted/{}.whl",
    }
    ways["git object"] = "/testbed/.git"
    return {
        f"{what} as {way}": (what, path.format(what)) in found
        for what in ("fix", "tests")
        for way, path in ways.items()
    }


def resolved(tasks, patch_of, backend):
    """Give the ids that `eval` resolves, and those on which it meets an error."""
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            {"instance_id": x.instance_id, "model_name_or_path": "x", "model_patch": patch_of(x)}
            for x in tasks
        ]
        (predictions := Path(folder, "predictions.jsonl")).write_text(
            "".join(f"{json.dumps(x)}\n" for x in rows)
        )
        report = repairgym.evaluate(tasks, predictions, out=Path(folder, "out"), backend=backend)
    return set(report["resolved_ids"]), set(report["error_ids"])


def check(tasks, backend="auto"):
    tasks = repairgym.build(tasks, backend=backend)
    for task in tasks:
        remove_tree(Store.current().root / "results" / prepare(task, backend).image.id)
    patches = {"reference": lambda task: task.patch, "empty": lambda _: "", "idle": lambda _: IDLE}
    runs = {name: resolved(tasks, patch_of, backend) for name, patch_of in patches.items()}
    searched = run_jobs(lambda task: search(task, backend), tasks, None)
    leaks = {task.instance_id: x if isinstance(x, list) else str(x) for task, x in searched if x}
    results = {
        "tasks": len(tasks),
        **{f"{name}_resolved": len(ids) for name, (ids, _) in runs.items()},
        "unresolved_references": sorted({task.instance_id for task in tasks} - runs["reference"][0]),
        "resolved_without_fix": sorted(runs["empty"][0] | runs["idle"][0]),
        "errors": sorted(set().union(*(errors for _, errors in runs.values()))),
        "leaks": leaks,
        "control": control(tasks[0], backend),
    }
    faults = ("unresolved_references", "resolved_without_fix", "errors", "leaks")
    return results | {"sound": all(results["control"].values()) and not any(results[x] for x in faults)}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soundness", description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--sample", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    tasks = list({x.instance_id: x for file in arguments.files for x in repairgym.load_tasks(file)}.values())
    sample = random.Random(arguments.seed).sample(tasks, min(arguments.sample, len(tasks)))
    results = check(sample, arguments.backend)
    print(json.dumps({"pool": len(tasks), **results}, indent=2))
    sys.exit(not results["sound"])


if __name__ == "__main__":
    main()

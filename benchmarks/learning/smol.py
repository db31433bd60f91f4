"""SmolLM2-135M-Instruct, SFT and then GRPO, on one-line bugs that `synth` puts into sqlparse.

The statement shows the faulty line, and the model has one reply to edit it. The same command resumes.
"""

import argparse
import json
import random
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import repairgym
from benchmarks.learning.costs import measured

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RELEASE = "pypi:sqlparse==0.4.4"
BUGS = 100
LONGEST_LINE = 50
HELD_OUT = 20


def edit_call(path, old, new):
    return json.dumps({"name": "edit", "arguments": {"path": path, "old": old, "new": new}})


EPISODE = {
    "system_prompt": f"Reply with {edit_call('FILE', 'WRONG LINE', 'RIGHT LINE')}",
    "toolset": ["edit"],
    "max_steps": 1,
    "max_new_tokens": 72,
    "max_context": 512,
    # A wrong edit can make the parser loop.
    "limits": {"test_timeout": 5},
}
SAMPLING = {**EPISODE, "batch_size": 20, "workers": 20}
SFT = {"method": "sft", "lora_rank": 8, "learning_rate": 1e-3, "episodes_per_step": 4, "epochs": 2}
GRPO = {
    "steps": 6,
    "lora_rank": 8,
    "learning_rate": 1e-4,
    "tasks_per_step": 3,
    "group_size": 6,
    "resample_rounds": 0,
    "max_idle_replies": 1,
    # The one reply that an episode has always ends it by `max_steps`.
    "mask_truncated": False,
}


class LineFix(NamedTuple):
    path: str
    before: str
    wrong: str
    right: str


def line_fix(task):
    """The task's fix, if it replaces one short line with another."""
    if len(re.findall(r"^[-+](?!--|\+\+)", task.patch, re.MULTILINE)) != 2:
        return None
    lines = re.search(r"^ (.*)\n-(.*)\n\+(.*)", task.patch, re.MULTILINE)
    if not lines:
        return None
    fix = LineFix(re.search(r"^\+\+\+ b/(.*)", task.patch, re.MULTILINE)[1], *map(str.strip, lines.groups()))
    return fix if max(len(fix.wrong), len(fix.right)) <= LONGEST_LINE else None


def with_short_statement(task):
    fix = line_fix(task)
    statement = f"In {fix.path}, after\n{fix.before}\nthis line is wrong:\n{fix.wrong}"
    return task.model_copy(update={"problem_statement": statement})


def demonstrate(tasks, out):
    """The reference fix as one call of `edit`. It fails where the wrong line's text occurs twice."""
    fixes = {task.instance_id: line_fix(task) for task in tasks}

    def reference_edit(episode):
        fix = fixes[episode.instance_id]
        return edit_call(fix.path, fix.wrong, fix.right)

    return list(repairgym.rollout(tasks, reference_edit, out=out, workers=2, **EPISODE))


def split_by_file(tasks):
    """Training and held-out tasks, with no file in both."""
    sizes, held_out, room = Counter(line_fix(task).path for task in tasks), set(), HELD_OUT
    for path in random.Random(0).sample(sorted(sizes), len(sizes)):
        if sizes[path] <= room:
            held_out.add(path)
            room -= sizes[path]
    return ([x for x in tasks if (line_fix(x).path in held_out) == wanted] for wanted in (False, True))


def make_tasks(out):
    """Training tasks, their demonstrations, and held-out tasks."""
    bugs = out / "bugs.jsonl"
    repairgym.synth(RELEASE, out=bugs, limit=BUGS, kinds=("operator", "boundary", "condition"), workers=1)
    short = [with_short_statement(task) for task in repairgym.load_tasks(bugs) if line_fix(task)]
    resolved = {x.instance_id: x for x in demonstrate(short, out / "demonstrations") if x.resolved}
    training, held_out = split_by_file([task for task in short if task.instance_id in resolved])
    return training, [resolved[task.instance_id] for task in training], held_out


def evaluate(model, tasks, out):
    episodes = list(repairgym.rollout(tasks, f"hf:{model}", out=out, temperature=0, **SAMPLING))
    calls = [[call["name"] for turn in episode.turns for call in turn.calls] for episode in episodes]
    return {
        "episodes": len(episodes),
        "calls_edit": sum("edit" in names for names in calls),
        "changes_a_file": sum(bool(episode.patch) for episode in episodes),
        "resolved": sum(episode.resolved for episode in episodes),
        "errors": sum(episode.outcome == "error" for episode in episodes),
    }


def run(out):
    """Each stage's results, as they come."""
    with measured() as cost:
        training, demonstrations, held_out = make_tasks(out)
    yield "tasks", {"training": len(training), "held_out": len(held_out), **cost}
    with measured() as cost:
        scores = evaluate(MODEL, held_out, out / "held-out-before")
    yield "before", scores | cost

    with measured() as cost:
        sft = repairgym.train(demonstrations, model=MODEL, out=out / "sft", **SFT, **EPISODE)
        scores = evaluate(sft.model, held_out, out / "held-out-sft")
    yield "sft", scores | {"losses": [round(row.loss, 3) for row in sft.metrics], **cost}

    with measured() as cost:
        grpo = repairgym.train(training, model=sft.model, out=out / "grpo", **GRPO, **SAMPLING)
        scores = evaluate(grpo.model, held_out, out / "held-out-grpo")
    steps = [
        x.model_dump(include={"episodes", "resolve_rate", "flat_groups", "errors"}) for x in grpo.metrics
    ]
    yield "grpo", scores | {"steps": steps, **cost}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning.smol", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/smol"))
    out = parser.parse_args().out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    for stage, results in run(out):
        print(stage, json.dumps(results), flush=True)


if __name__ == "__main__":
    main()

"""Writes the samples of the present format version: `cd tests && python -m stored.write`.

Users' files must open in every later release, so a released version's samples never change. When
`FORMAT_VERSION` rises, run this, commit the new folder, and keep the tests passing on all the old ones.

Each job below is one call of the product, relative to a sample's folder. The tests make the same calls.
"""

import asyncio
import hashlib
import json
import os
import shutil
import socket
import stat
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import repairgym
from repairgym import Candidate, Episode, Recipe, Reply
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.specs import load_policy
from repairgym.images.build import image_key
from repairgym.images.built import BuiltImage
from repairgym.images.published import import_key
from repairgym.images.registry import pull_key
from repairgym.images.snapshot import TRACKED_LIST
from repairgym.images.steps import Builder, StepRecord
from repairgym.inference.verifiers.specs import load_verifier
from repairgym.mining.source import unbuildable
from repairgym.store.home import Store
from repairgym.store.layers import Image, Member
from repairgym.store.programs import architecture
from repairgym.versions import FORMAT_VERSION

from projects import BUGGY, FIX, SUBMIT, call, diff, git, make_toy_task

SOURCE = "file:///samples/calc.git"
"""Names no machine's folder. `served_from` tells git where it is."""
SUMS = "SHA256SUMS"
EXPORTS = {
    "messages.jsonl": "run",
    "messages.parquet": "run",
    "tokens.jsonl": "run",
    "preference.json": "run",
    "predictions.jsonl": "run",
    "atif.jsonl": "run",
    "step-values.jsonl": "search",
    "step-preferences.jsonl": "search",
}
WRONG = call("edit", path="calc/__init__.py", old="a - b", new="a * b")
EPISODES = {
    "backend": "native",
    "system_prompt": "Fix it.",
    "toolset": ["edit"],
    "max_steps": 2,
    "workers": 1,
}
RECIPE = Recipe(toolchain=("python=3.11",), date="2023-04-18", install=("true",), test_args=("-x",))
STEP = ("an earlier layer", "a command")
FILES = [
    Member("testbed/calc.py", stat.S_IFREG | 0o644, b"one = 1\n"),
    Member(f"testbed/{TRACKED_LIST}", stat.S_IFREG | 0o644, b"calc.py\0"),
]


class Scripted(repairgym.Policy):
    """Fixes and spoils in turn. Its token ids stand for the first bytes of each text."""

    name = "scripted"

    def __init__(self):
        self.edits = 0

    def act(self, episode):
        self.edits += not episode.turn
        text = SUBMIT if episode.turn else (WRONG, FIX)[self.edits % 2]
        history, ids = episode.tokens[-1].ids if episode.tokens else [], list(text.encode()[-6:])
        return Reply(text, [*history, *b"next"], ids, [-token / 256 for token in ids])


class LikesPlus(repairgym.Verifier):
    name = "likes-plus"

    def score(self, problem, candidates):
        return [0.9 if "+    return a + b" in x.patch else 0.1 for x in candidates]


def served_from(clone):
    return {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": f"url.{clone}.insteadOf",
        "GIT_CONFIG_VALUE_0": SOURCE,
    }


def toy():
    return repairgym.load_tasks("tasks.jsonl", ids=["calc-1"])[0]


def validate(backend="native"):
    return repairgym.validate([toy()], out="valid.jsonl", repeats=1, backend=backend)


def mine(backend="native"):
    return repairgym.mine(SOURCE, out="mined.jsonl", backend=backend)


def evaluate(backend="native", task=None):
    return repairgym.evaluate([task or toy()], "exports/predictions.jsonl", out="eval", backend=backend)


def roll_out(task=None, **more):
    return repairgym.rollout([task or toy()], Scripted(), samples=2, out="run", **EPISODES, **more)


def search(task=None, **more):
    how = {"search": "best-of-n", "search_width": 2, "verifier": LikesPlus()}
    return repairgym.rollout([task or toy()], Scripted(), out="search", **EPISODES, **how, **more)


def select(backend="native", task=None):
    return repairgym.select(
        [task or toy()], "run", out="chosen.jsonl", verifiers=[LikesPlus()], backend=backend
    )


def export(name, folder="exports"):
    return repairgym.export(EXPORTS[name], format=name.partition(".")[0], out=f"{folder}/{name}")


def train_grpo(steps=1, task=None, **more):
    sizes = {"tasks_per_step": 1, "group_size": 4, "resample_rounds": 3, "max_new_tokens": 1, "batch_size": 1}
    own = {
        "lora_rank": 2,
        "mask_truncated": False,
        "max_idle_replies": 2,
        "learning_rate": 0.01,
        "steps": steps,
    }
    return repairgym.train([task or toy()], model="base", out="grpo", **EPISODES, **sizes, **own, **more)


def train_stages(steps=1, **more):
    """The last stage starts from the one before it, and has a value model."""
    stages = [
        {"name": "played", "method": "rollout", "policy": "reference"},
        {"name": "sft", "method": "sft", "steps": 1},
        {"name": "oreo", "method": "oreo", "data": "exports/messages.jsonl", "steps": steps},
    ]
    own = {"stages": stages, "learning_rate": 0.01}
    return repairgym.train([toy()], model="base", out="stages", **EPISODES, **own, **more)


def model_outputs():
    """A few numbers from each kind of trained model, loaded as a user would."""
    problem = SimpleNamespace(instance_id="calc-1", problem_statement="Fix it.")
    messages = repairgym.load_run("run")[0].messages
    numbers = list(
        load_verifier("value:stages/oreo/value").score(problem, [Candidate("", messages=messages)])
    )
    for model in ("grpo/model", "grpo/adapter", "stages/model"):
        policy = load_policy(f"hf:{model}", [], EpisodeConfig(max_new_tokens=1))
        numbers += asyncio.run(policy.act(Episode("calc-1", messages=messages[:2]))).logprobs
    return numbers


def checksums(folder):
    """As `sha256sum` prints them. A link stands as its target's name."""
    lines = []
    for path in sorted(folder.rglob("*")):
        if path.name != SUMS and (path.is_symlink() or path.is_file()):
            data = os.readlink(path).encode() if path.is_symlink() else path.read_bytes()
            lines.append(f"{hashlib.sha256(data).hexdigest()}  {path.relative_to(folder)}\n")
    return "".join(lines)


def _write_tasks(task):
    row = {
        "repo": "example/calc",
        "source": SOURCE,
        "base_commit": task.base_commit,
        "problem_statement": "é",
    }
    pointer = {"path": "calc.py", "old": (0, 1), "new": (0, 2)}
    others = [
        row
        | {"instance_id": "built", "recipe": RECIPE, "patch": "", "an_unknown_column": {"kept": [1, None]}},
        row
        | {
            "instance_id": "published",
            "image": "localhost/calc:1",
            "workdir": "/calc",
            "bug_patch": task.patch,
        }
        | {
            "hidden_paths": ["tests"],
            "leak_paths": ["/fix.patch"],
            "expected_results": [("test_a", "PASSED")],
        }
        | {"eval_script": "true", "log_parser": "parse_log_pytest", "eval_type": "fail_only"}
        | {
            "security_tests": ["test_a"],
            "resolve_rate": 0.5,
            "rated_episodes": 2,
            "rated_policy": "scripted",
        },
        row
        | {"instance_id": "untested", "patch": diff({"calc/__init__.py": BUGGY + "\n"})}
        | {"context_files": [{"path": "calc/__init__.py", "text": BUGGY}], "unstated_names": ["add"]}
        | {"statement_origin": "issue", "statement_source": "#1", "test_author": "scripted"},
        {"instance_id": "pointer", "source": "pypi:calc==1.0", "problem_statement": "é"}
        | {
            "release_fix": {"source": "pypi:calc==1.1", "fix": [pointer], "tests": [pointer]}
            | {"test_files": ["test_calc.py"], "failing": 1}
        },
    ]
    repairgym.convert_tasks([task, *others], format="repairgym", out="tasks.jsonl")
    repairgym.convert_tasks([task], format="verl", out="verl.parquet")


def _write_store():
    """A real build's layers are large and not ours, so these hold one file."""
    tasks = repairgym.load_tasks("tasks.jsonl")
    built, published = tasks.by_id("built"), tasks.by_id("published")
    with patch.dict(os.environ, REPAIRGYM_HOME="home"):
        store = Store.current()
    layer = (
        Builder(store, None).once(STEP, lambda: StepRecord(layer=store.add_layer("snapshot", FILES))).layer
    )
    sources = {
        image_key(built, built.base_commit): "built",
        pull_key(published.image): "pulled",
        import_key(published): "imported",
    }
    for key, source in sources.items():
        image = Image(architecture=architecture(), layers=(layer,), env=(("SOURCE", source),))
        with open("tags.txt", "a") as tags:
            print(source, image.tag, file=tags)
        store.put("images", key, BuiltImage(image=image, source=source, recipe=RECIPE))


def _write_all(clone):
    from rl.players import save_player

    task = make_toy_task(clone).model_copy(update={"source": SOURCE})
    git(clone, "bundle", "create", os.path.abspath("calc.bundle"), "HEAD", "main")
    _write_tasks(task)
    _write_store()
    for job in (validate, mine, roll_out, search, select):
        job()
    repairgym.synth(SOURCE, out="synth.jsonl", limit=1, backend="native")
    unbuildable(task.model_copy(update={"recipe": RECIPE}), "It failed.", Path("failed.jsonl"), "native")
    for name in EXPORTS:
        export(name)
    evaluate()
    save_player("base", width=4)
    assert train_grpo().metrics[0].updated
    train_stages()
    Path("outputs.txt").write_text(json.dumps(model_outputs()))


def _tidy(folder, scratch):
    """Leaves out what nothing reads: locks, logs, peft's own card, and plots named after the machine."""
    for pattern in ("locks", "tensorboard"):
        for path in list(folder.rglob(pattern)):
            shutil.rmtree(path)
    for path in [
        *folder.rglob("lock"),
        *folder.rglob(".lock"),
        *folder.glob("*.log"),
        *folder.rglob("README.md"),
    ]:
        path.unlink()
    for path in folder.rglob("adapter_config.json"):  # It names the base model by its whole path.
        path.write_text(path.read_text().replace(f"{folder.resolve()}/", ""))
    for path in folder.rglob("*"):
        for private in (scratch, Path.home() / ".", sys.prefix, socket.gethostname()):
            if path.is_file() and len(str(private)) > 5 and os.fsencode(private) in path.read_bytes():
                sys.exit(f"{path.relative_to(folder)} holds {private}, which is this machine's.")


def main():
    target = Path(__file__).absolute().with_name(f"v{FORMAT_VERSION}")
    if target.exists():
        sys.exit(f"{target} exists. Remove it first, but only if no release has written this version.")
    with tempfile.TemporaryDirectory() as scratch:
        clone, folder = Path(scratch, "calc"), Path(scratch, "sample")
        clone.mkdir()
        folder.mkdir()
        with chdir(folder), patch.dict(os.environ, served_from(clone)):
            _write_all(clone)
        _tidy(folder, scratch)
        (folder / SUMS).write_text(checksums(folder))
        shutil.copytree(folder, target, symlinks=True)


if __name__ == "__main__":
    main()

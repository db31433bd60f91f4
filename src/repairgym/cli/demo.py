"""Defines the commands that try an installation: `demo` and `doctor`."""

import os
import shlex
import shutil
import sys
from typing import Annotated

import typer

import repairgym
from repairgym.cli import options
from repairgym.cli.episodes import play_with_progress
from repairgym.cli.images import build_with_progress
from repairgym.errors import install_command

_TASKS = ("sqlparse-0.4.4-deepcopy", "sqlparse-0.4.4-nested-order", "tabulate-0.9.0-tuple-widths")
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NEXT = """\
Next:
  {command} tasks list starter
  {command} eval starter --predictions gold --out runs/gold
  {command} rollout starter --policy reference --out runs/reference
  {command} export runs/reference --format messages --out runs/messages.jsonl
With a model:
  {install}
  {command} train runs/reference --method sft --model {model} --steps 1 --out runs/sft"""


def _looks_and_leaves(episode: "repairgym.Episode") -> str:
    return '{"name": "submit"}' if episode.turn else "```bash\ngit log --oneline && ls\n```"


def _own_command() -> str:
    """Say how to call this installation, which is not on the PATH unless its environment is activated."""
    found = shutil.which("repairgym")
    return (
        "repairgym"
        if found and os.path.realpath(found) == os.path.realpath(sys.argv[0])
        else shlex.quote(sys.argv[0])
    )


def demo(machine: options.Machine) -> None:
    """Build a few starter tasks, then play and grade episodes on them."""
    tasks = repairgym.load_tasks("starter", ids=_TASKS)
    build_with_progress(tasks, as_json=False, **vars(machine))
    rows = []
    for name, policy in (("reference", "reference"), ("does nothing", _looks_and_leaves)):
        options.say(f"Playing with the policy: {name}")
        for episode in play_with_progress(tasks, policy, **vars(machine)):
            steps = len(episode.turns)
            reward = "none" if episode.reward is None else f"{episode.reward:.2f}"
            rows.append((episode.instance_id, name, steps, episode.outcome, reward))
    options.table(("task", "policy", "steps", "outcome", "reward"), rows)
    print(_NEXT.format(command=_own_command(), install=install_command("train"), model=_MODEL))
    raise typer.Exit(1 if any("error" in row for row in rows) else 0)


def doctor(
    verify: Annotated[
        bool, typer.Option("--verify", help="Read the whole store, and restore or remove what is damaged.")
    ] = False,
) -> None:
    """Say what works on this machine, and how to fix what does not."""
    checks = repairgym.doctor(verify=verify)
    options.table(("part", "", "detail"), [(x.name, "ok" if x.ok else "no", x.detail) for x in checks])
    works = {check.name for check in checks if check.ok}
    if "store" not in works or not works & {"native", "docker"}:
        options.say("Episodes cannot run yet: they need the store and one backend.", "red")
        raise typer.Exit(1)
    if verify and "contents" not in works:
        raise typer.Exit(1)
    options.say("Episodes can run. Try `repairgym demo`.")

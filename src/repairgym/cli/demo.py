"""`repairgym demo`: the whole flow on a few starter tasks, with no model."""

import sys
from pathlib import Path

import typer

import repairgym
from repairgym.cli import display, options
from repairgym.cli.building import build_with_progress
from repairgym.cli.episodes import play_with_progress

_TASKS = ("sqlparse-0.4.4-deepcopy", "sqlparse-0.4.4-nested-order", "tabulate-0.9.0-tuple-widths")
_NEXT = """\
Next:
  {command} tasks list starter
  {command} eval starter --predictions gold --out runs/gold
  {command} rollout starter --policy reference --out runs/reference
  {command} export runs/reference --format messages --out runs/messages.jsonl
With a model, after `make install-train` or `pip install 'repairgym[train]'`:
  {command} train starter --model HuggingFaceTB/SmolLM2-135M-Instruct --steps 1 --out runs/train"""


def _looks_and_leaves(episode: "repairgym.Episode") -> str:
    return '{"name": "submit"}' if episode.turn else "```bash\ngit log --oneline && ls\n```"


def demo(backend: options.Backend = "auto", workers: options.Workers = None) -> None:
    """Build a few starter tasks, then play and grade episodes on them."""
    tasks = repairgym.load_tasks("starter", ids=_TASKS)
    build_with_progress(tasks, backend, workers, as_json=False)
    rows = []
    for name, policy in (("reference fix", "reference"), ("does nothing", _looks_and_leaves)):
        display.say(f"Playing with the policy: {name}")
        for episode in play_with_progress(tasks, policy, backend=backend, workers=workers):
            steps = sum(message["role"] == "assistant" for message in episode.messages)
            reward = "none" if episode.reward is None else f"{episode.reward:.2f}"
            rows.append((episode.instance_id, name, steps, episode.outcome, reward))
    display.table(("task", "policy", "steps", "outcome", "reward"), rows)
    program = Path(sys.argv[0])
    print(_NEXT.format(command="repairgym" if program.is_absolute() else program))
    raise typer.Exit(1 if any("error" in row for row in rows) else 0)

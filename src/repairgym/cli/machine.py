"""Defines the commands that set a machine up and try it: `build`, `images`, `demo` and `doctor`."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import repairgym
from repairgym.cli import options
from repairgym.cli.episodes import play_with_progress
from repairgym.errors import InputError, install_command

if TYPE_CHECKING:
    from repairgym.images.built import ImageResult

_DEMO_TASKS = ("sqlparse-0.4.4-deepcopy", "sqlparse-0.4.4-nested-order", "tabulate-0.9.0-tuple-widths")
_DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NEXT = """\
Next:
  {command} tasks list starter
  {command} eval starter --predictions gold --out runs/gold
  {command} rollout starter --policy reference --out runs/reference
  {command} export runs/reference --format messages --out runs/messages.jsonl
With a model:
  {install}
  {command} train runs/reference --method sft --model {model} --steps 1 --out runs/sft"""


def build(
    tasks: options.Tasks,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each task.")] = False,
    policy: Annotated[
        str | None,
        typer.Option(help="A policy that proposes recipes where none is inferred.", metavar="SPEC"),
    ] = None,
    base_url: options.BaseUrl = None,
    *,
    machine: options.Machine,
    choice: options.BuildChoice,
) -> None:
    """Build the tasks' images."""
    build_with_progress(choice.load(tasks), as_json, policy=policy, base_url=base_url, **vars(machine))


def build_with_progress(tasks: "Sequence[repairgym.Task]", as_json: bool, **settings: Any) -> None:
    with options.progress("Building", len(tasks)) as advance:

        def report(result: "ImageResult") -> None:
            advance(f"{result.instance_id}: {result.image or 'failed'}")
            if as_json and result.image:
                print(json.dumps({"instance_id": result.instance_id, "image": result.image}), flush=True)

        repairgym.build(tasks, on_result=report, **settings)


def list_images(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with each locked recipe.")] = False,
) -> None:
    """List the store's images and the disk space that they take."""
    listing = repairgym.list_images()
    if as_json:
        print(json.dumps(asdict(listing), indent=2, default=lambda recipe: recipe.model_dump(mode="json")))
        return
    size = options.megabytes
    rows = [(x.tag, x.source, size(x.own_bytes), size(x.shared_bytes)) for x in listing.images]
    options.table(("image", "source", "own", "shared"), rows)
    print(f"{size(listing.total_bytes)} on disk, {size(listing.unused_bytes)} of it in unused layers.")


def pull(
    source: Annotated[
        str, typer.Argument(metavar="TASKS|IMAGE", help="A task file, hf:NAME, or the name of one image.")
    ],
    *,
    machine: options.Machine,
    choice: options.TaskChoice,
) -> None:
    """Bring the tasks' published images into the store, with their leaks removed. Needs no Docker."""
    from repairgym.images.published import names_an_image

    tasks = None if names_an_image(source) else choice.load(source)
    total = sum(1 for task in tasks if task.published_image) if tasks else 1
    with options.progress("Pulling", total) as advance:
        tags = repairgym.pull_images(
            tasks or source,
            on_result=lambda result: advance(f"{result.instance_id}: {result.image or 'failed'}"),
            **vars(machine),
        )
    options.table(("name", "image"), tags.items())


def save(
    tasks: options.Tasks,
    out: Annotated[Path, typer.Option(help="The file to write, such as images.tar.", metavar="FILE")],
    overwrite: options.Overwrite = False,
    *,
    choice: options.BuildChoice,
) -> None:
    """Write the built tasks' images to one file, for `images load`."""
    tags = repairgym.save_images(choice.load(tasks), out=out, overwrite=overwrite)
    print(f"Saved the images of {len(tags)} tasks in {options.megabytes(out.expanduser().stat().st_size)}.")


def push(
    tasks: options.Tasks,
    repository: Annotated[str, typer.Argument(metavar="REGISTRY/NAME", help="A repository, without a tag.")],
    *,
    choice: options.BuildChoice,
) -> None:
    """Push the built tasks' images to a registry, for `images load` or any container runtime."""
    chosen = choice.load(tasks)
    with options.progress("Pushing", len(chosen)) as advance:
        names = repairgym.push_images(
            chosen, repository, on_result=lambda result: advance(result.instance_id)
        )
    options.table(("task", "image"), names.items())


def load(
    source: Annotated[
        str, typer.Argument(metavar="FILE|REGISTRY/NAME", help="What `images save` or `images push` wrote.")
    ],
    tasks: Annotated[str | None, typer.Option(help=f"Only their images. {options.TASKS}")] = None,
    *,
    choice: options.BuildChoice,
) -> None:
    """Bring saved or pushed images into the store, so that their tasks need no build."""
    if tasks is None and choice != options.BuildChoice():
        raise InputError("These flags choose among tasks. Name the tasks with --tasks.")
    print(f"Loaded {len(repairgym.load_images(source, tasks=choice.load(tasks) if tasks else None))} images.")


def prune(
    images: Annotated[
        list[str] | None, typer.Argument(metavar="[IMAGE]...", help="Remove these first: tags, or sources.")
    ] = None,
) -> None:
    """Remove what no image uses, and the unpacked layers."""
    print(f"Freed {options.megabytes(repairgym.prune_images(images or ()))}.")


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
    tasks = repairgym.load_tasks("starter", ids=_DEMO_TASKS)
    build_with_progress(tasks, as_json=False, **vars(machine))
    rows = []
    for name, policy in (("reference", "reference"), ("does nothing", _looks_and_leaves)):
        options.say(f"Playing with the policy: {name}")
        for episode in play_with_progress(tasks, policy, **vars(machine)):
            steps = len(episode.turns)
            reward = "none" if episode.reward is None else f"{episode.reward:.2f}"
            rows.append((episode.instance_id, name, steps, episode.outcome, reward))
    options.table(("task", "policy", "steps", "outcome", "reward"), rows)
    print(_NEXT.format(command=_own_command(), install=install_command("train"), model=_DEMO_MODEL))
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

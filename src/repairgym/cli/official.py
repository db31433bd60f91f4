"""Reading a command line that was written for `python -m swebench.harness.run_evaluation`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from repairgym.cli import display
from repairgym.errors import InputError

DEFAULT_DATASET = "SWE-bench/SWE-bench_Lite"
ID_FLAGS = ("-i", "--instance_ids")

_SHORT_NAMES = {
    **dict.fromkeys(("swe-bench", "swebench", "swe_bench"), "SWE-bench/SWE-bench"),
    **dict.fromkeys(
        ("lite", "swe-bench-lite", "swebench-lite", "swe_bench_lite", "swe-bench_lite"), DEFAULT_DATASET
    ),
}
_KEPT = "images stay in the store until `repairgym images prune`"
_NAMED = "a row's `image` names its image, and --rebuild builds from source instead"
_IGNORED = {
    "--open_file_limit": "sandboxes inherit the limit that `ulimit -n` sets",
    **dict.fromkeys(("--cache_level", "--clean"), _KEPT),
    **dict.fromkeys(
        ("--namespace", "-n", "--force_rebuild", "--instance_image_tag", "--env_image_tag"), _NAMED
    ),
}
_REFUSED_IF_TRUE = {
    "--modal": "repairgym grades on this machine. Leave the flag out; --shard spreads the work over several",
    "--rewrite_reports": (
        "every run rewrites the reports, and grades only what has no verdict yet. Leave the flag out, or use "
        "`repairgym merge DIR --out DIR` to grade nothing"
    ),
}


class OfficialCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(_translated(args)))


def _translated(arguments: list[str]) -> Iterator[str]:
    """Gives each of `-i`'s values a flag of its own, and takes out the flags that mean nothing here."""
    left = arguments[::-1]
    while left:
        flag, equals, value = (argument := left.pop()).partition("=")
        if flag in _IGNORED or flag in _REFUSED_IF_TRUE:
            if not equals and left and not left[-1].startswith("-"):
                value = left.pop()
            if flag in _IGNORED:
                display.say(f"{flag} is ignored: {_IGNORED[flag]}.", "yellow")
            elif value.lower() not in ("no", "false", "f", "n", "0"):
                raise InputError(f"{flag} is not supported: {_REFUSED_IF_TRUE[flag]}.")
        elif argument in ID_FLAGS and left:
            yield from (argument, left.pop())
            while left and not left[-1].startswith("-"):
                yield from (argument, left.pop())
        else:
            yield argument


def task_source(dataset_name: str, split: str | None) -> tuple[str, str | None]:
    """What `-d` and `-s` mean to `load_tasks`. The official harness ignores the split of a file."""
    path = Path(dataset_name).expanduser()
    if dataset_name.startswith("hf:"):
        return dataset_name, split
    if (in_folder := path / f"{split or 'test'}.parquet").is_file():
        return str(in_folder), None
    if dataset_name == "starter" or path.is_file() or path.suffix in (".json", ".jsonl", ".gz", ".parquet"):
        return dataset_name, None
    return f"hf:{_SHORT_NAMES.get(dataset_name.lower(), dataset_name)}", split

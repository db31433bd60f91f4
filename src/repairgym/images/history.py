"""The last step of every image: bytecode, fixed times, and a history of one commit."""

import shlex
from collections.abc import Iterable

from repairgym.images.baseline import TRACKED_LIST, default_ignores
from repairgym.images.steps import Step
from repairgym.languages.python import commands, conventions
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.store.layers import MTIME

_GIT_SETTINGS = {
    "user.name": "repairgym",
    "user.email": "repairgym@localhost",
    "gc.auto": "0",
    # A layer keeps a file's size and time but not its inode, so only those may mark it as changed.
    "core.checkStat": "minimal",
    "core.trustctime": "false",
}


def commit_snapshot(step: Step, tracked: Iterable[str]) -> None:
    """A new repository with one commit: no history, so nothing later can be in it."""
    sources = [path for path in tracked if not conventions.is_generated(path)]
    step.sandbox.write(f"{RUN_DIR}/sources", "\0".join([*sources, ""]).encode(errors="surrogateescape"))
    settings = "\n".join(f"git config {name} {value}" for name, value in _GIT_SETTINGS.items())
    script = f"""
find . -name .git -prune -exec rm -rf {{}} +
find . -exec touch -h -d @{MTIME} {{}} +
{commands.finish_snapshot()}
git init -q --template= -b main
{settings}
mkdir .git/info
printf '%s\\n' {shlex.join(default_ignores(sources))} > .git/info/exclude
git update-index --add --remove -z --stdin < {RUN_DIR}/sources
git add --all
git -c core.logAllRefUpdates=false commit -q --allow-empty -m Snapshot
git repack -adq
git ls-files -z > {TRACKED_LIST}"""
    dates = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), f"@{MTIME} +0000")
    step.run("Committing the snapshot", script, dates)

"""What a published image's own git data is needed for, before it goes. The image's git does the work."""

import os
import posixpath
import shlex
from dataclasses import dataclass

from repairgym.images.filetree import FileTree, Folder
from repairgym.images.steps import Step
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import REPO_ROOT

GIT_ENV = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "HOME": RUN_DIR,
    "XDG_CONFIG_HOME": RUN_DIR,
    "GIT_LITERAL_PATHSPECS": "1",
}
"""The image's own settings could name hooks, filters or another index format."""

# Commits on top of the base that were made in this clone are its set-up (SWE-bench's last step makes one).
_CHECK_OUT = f"""
base=$(git rev-parse -q --verify "$BASE^{{commit}}") || exit 0
[ "$base" != "$(git rev-parse HEAD)" ] || exit 0
if git merge-base --is-ancestor "$base" HEAD; then
  [ "$CLONED" -gt "$(git log -1 --format=%ct "$base")" ] || CLONED=99999999999
  git log -g --format='%H %gs' HEAD > {RUN_DIR}/reflog || true
  upstream=$(git log --format='%H %ct' "$base"..HEAD | while read -r commit time; do
    [ "$time" -ge "$CLONED" ] || grep -q "^$commit commit" {RUN_DIR}/reflog || echo "$commit"
  done)
  [ "$upstream" ] || exit 0
fi
if [ -s {RUN_DIR}/bug.patch ]; then  # A row may name the commit that already has its bug.
  GIT_INDEX_FILE={RUN_DIR}/index git read-tree "$base"
  GIT_INDEX_FILE={RUN_DIR}/index git apply --cached --check {RUN_DIR}/bug.patch 2>/dev/null || exit 0
fi
count=0
while IFS= read -rd '' path; do
  count=$((count + 1))
  git diff --binary HEAD -- "$path" > {RUN_DIR}/edit.$count
done < <(git diff --name-only --no-renames -z HEAD)
git -c core.hooksPath=/dev/null checkout -q --force --detach "$base"
for number in $(seq "$count"); do git apply {RUN_DIR}/edit.$number || true; done"""

_READ_HISTORY = f"""
git ls-files -z > {RUN_DIR}/tracked
git ls-tree -r HEAD | awk '$2 == "blob" {{ print $3 }}' | sort -u > {RUN_DIR}/blobs
git rev-list --max-parents=0 HEAD > {RUN_DIR}/roots
{{ git describe --tags --abbrev=0 2>/dev/null || true; }} | tr '\\n' '\\0' > {RUN_DIR}/tags"""
_WITHOUT_HISTORY = f"""
touch {RUN_DIR}/{{tracked,roots,tags}}
cd /
find {REPO_ROOT} -maxdepth 3 -type f -not -path '*/.*' -exec git hash-object {{}} + \\
  | sort -u > {RUN_DIR}/blobs"""

# A repository is the project's if it has the project's first commit, or most of its files.
_FIND_RELATED = f"""
count() {{ git --git-dir="$1" cat-file --batch-check < "$2" 2>/dev/null | grep -vc missing || true; }}
while IFS= read -rd '' folder; do
  blobs=$(count "$folder" {RUN_DIR}/blobs)
  if (( $(count "$folder" {RUN_DIR}/roots) || 2 * blobs > $(wc -l < {RUN_DIR}/blobs) )); then
    printf '%s\\0' "$folder"
    if [[ $folder == */.git ]]; then
      git --git-dir="$folder" ls-files -z | while IFS= read -rd '' path; do
        printf '%s\\0' "${{folder%.git}}$path"
      done || true
    fi
  fi
done < {RUN_DIR}/repositories > {RUN_DIR}/related"""


@dataclass(frozen=True)
class Checkout:
    tracked: list[str]
    """Relative to the repository."""
    other_clones: list[str]
    """The git folders and files of the project's clones elsewhere in the image."""
    tag: str | None
    """The last release before this commit, for a project that asks git for its version."""


def check_out(step: Step, tree: FileTree, base_commit: str, bug_patch: str, env: dict[str, str]) -> Checkout:
    """Bring the repository to `base_commit` if the image has it, in the sandbox and in `tree`."""
    has_history = not step.sandbox.run("test -e .git && git rev-parse HEAD", timeout=60, env=env).exit_code
    others = [
        path
        for path, node in tree.walk()
        if isinstance(node, Folder)
        and {"HEAD", "objects"} <= node.children.keys()
        and not path.startswith(f"{REPO_ROOT}/.git/")
        and path != f"{REPO_ROOT}/.git"
    ]
    step.sandbox.write(f"{RUN_DIR}/repositories", os.fsencode("".join(f"{path}\0" for path in others)))
    if has_history and base_commit and not base_commit.startswith("-"):
        step.sandbox.write(f"{RUN_DIR}/bug.patch", bug_patch.encode(errors="surrogateescape"))
        own = tree.files(f"{REPO_ROOT}/.git").values()
        cloned = min((file.mtime for file in own if not file.is_symlink), default=0)
        script = f"BASE={shlex.quote(base_commit)} CLONED={cloned}{_CHECK_OUT}"
        step.run(f"Checking out {base_commit[:12]}", script, env, "Correct the task's `base_commit`.")
        changes = step.sandbox.changes(REPO_ROOT)
        tree.take_in(x for x in changes if ".git" not in x.path.split("/"))
    step.run(
        "Looking for other clones", (_READ_HISTORY if has_history else _WITHOUT_HISTORY) + _FIND_RELATED, env
    )
    tracked, related, tags = (
        read_paths(step, f"{RUN_DIR}/{name}") for name in ("tracked", "related", "tags")
    )
    present = [path for path in dict.fromkeys(tracked) if tree.file(posixpath.join(REPO_ROOT, path))]
    return Checkout(present, related, tags[0] if tags else None)


def read_paths(step: Step, file: str) -> list[str]:
    return os.fsdecode(step.sandbox.read(file)).split("\0")[:-1]

"""The files of a commit's submodules, which a snapshot holds as its own."""

import posixpath
import re
from pathlib import Path

from repairgym.errors import BuildError
from repairgym.images import git
from repairgym.patches.changes import Blob


def read_submodules(location: str, revision: str) -> tuple[dict[str, Blob], list[str]]:
    """Read the files of all that can be had, and say for each other one why it cannot.

    A local clone gives them from its own git folder, and a remote one from their URLs.
    """
    files: dict[str, Blob] = {}
    absent: list[str] = []
    for module in git.submodules(location, revision):
        try:
            source = _url(location, module) if git.is_remote(location) else _folder(location, module)
            own, (inner, lacking) = (
                git.read_files(source, module.commit),
                read_submodules(source, module.commit),
            )
        except BuildError as error:
            absent.append(f"The submodule {module.path} cannot be read. {error}")
        else:
            files |= {f"{module.path}/{path}": blob for path, blob in {**own, **inner}.items()}
            absent += lacking
    return files, absent


def _folder(location: str, module: git.Submodule) -> str:
    with git.opened(location) as run:
        folder = Path(run.rev_parse("--absolute-git-dir"), "modules", module.name.lstrip("/"))
    if ".." in module.name.split("/") or not folder.is_dir():
        raise BuildError(
            f"{location} lacks it. Run `git submodule update --init --recursive` there, "
            "at a commit that has it."
        )
    return str(folder)


def _url(location: str, module: git.Submodule) -> str:
    """The repository chooses this address, so it may name no other protocol, and no folder but a sibling."""
    if module.url.startswith(("./", "../")) and (base := re.fullmatch(r"(\w+://[^/]*|[^/]*:)(.*)", location)):
        if location.startswith("file:") and not re.fullmatch(r"\.\./(?!\.\./?$)[^/]+/?", module.url):
            raise BuildError(f"It lies at {module.url!r}, and not beside its parent. Use a clone.")
        return base[1] + posixpath.normpath(f"{base[2]}/{module.url}")
    url = re.sub(r"^git://|^git@([\w.-]+):", lambda x: f"https://{x[1]}/" if x[1] else "https://", module.url)
    if not url.startswith("https://"):
        raise BuildError(
            f"It lies at {module.url!r}, which is no https address. "
            "Clone the repository with its submodules, and build from that clone."
        )
    return url

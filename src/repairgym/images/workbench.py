"""Fitting a pulled image out for our sandboxes, once for all the tasks on it."""

import logging
import os
import posixpath
import shlex
import stat
from collections.abc import Mapping

from repairgym.errors import BuildError
from repairgym.images import base, network
from repairgym.images.filetree import File, FileTree, Folder, symlink, tree_of
from repairgym.images.skopeo import REBUILD
from repairgym.images.steps import TOOLS, Builder, Step, StepRecord, image_of
from repairgym.images.toolchains import conda_layer
from repairgym.languages.python import commands
from repairgym.languages.python.pytest_runner import in_sandbox_file
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import REPO_ROOT
from repairgym.store.image import Image

log = logging.getLogger(__name__)

_DOCKER_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_LOADERS = {"amd64": "/lib64/ld-linux-x86-64.so.2", "arm64": "/lib/ld-linux-aarch64.so.1"}
_PYTHON_PROJECT = ("setup.py", "setup.cfg", "pyproject.toml", "requirements.txt", "tox.ini")
_OF_ONE_SHELL = {"_", "PWD", "OLDPWD", "SHLVL", "PS1", "PS2", "PROMPT_COMMAND", "LS_COLORS", "HOSTNAME"}
_LEFT_OUT = ("/tmp", "/var/tmp", "/root/.cache", TOOLS)
_NAME_PYTHON = '{ type python || { found=$(type -p python3) && ln -s python3 "${found%3}"; }; }'
_ADD_PYTEST = f"""
cd /
if python -m pip --version; then
  python -m pip list --format=freeze | {{ grep == || true; }} > {RUN_DIR}/installed
  python -m pip install --no-compile --no-cache-dir --retries 1 -c {RUN_DIR}/installed pytest
else
  python=$(command -v python)
  uv pip list --python "$python" --format=freeze > {RUN_DIR}/installed
  uv pip install --python "$python" --no-cache -c {RUN_DIR}/installed pytest
fi
python -c 'import pytest'"""


class _Environment(StepRecord):
    env: dict[str, str]


def workbench(builder: Builder, pulled: Image, workdir: str) -> Image:
    """The pulled image with our guest, the repository at /testbed, and the project's tools on PATH."""
    env = {"PATH": _DOCKER_PATH, **commands.ENV, **dict(pulled.env), "PYTHONDONTWRITEBYTECODE": "1"}
    layers = [*pulled.layers, base.guest_layer(builder)]

    def arrange() -> StepRecord:
        lower = tree_of(builder.store, layers)
        _check_programs(lower, env["PATH"], pulled.architecture)
        return StepRecord(
            layer=builder.store.add_layer("workspace", _arranged(lower, workdir).members_above(lower))
        )

    layers.append(builder.once(("workspace", [x.digest for x in layers], workdir), arrange).layer)
    image = image_of(layers, env)
    done = builder.store.once(
        "steps", f"environment-{image.id}", _Environment, lambda: _set_up(builder, image), lambda x: [x.layer]
    )
    return image_of([*layers, done.layer], done.env)


def _check_programs(tree: FileTree, path: str, architecture: str) -> None:
    found = {
        "glibc": tree.has(_LOADERS[architecture]),
        "bash": tree.has("/bin/bash"),
        "git": any(tree.has(f"{folder}/git") for folder in path.split(":")),
    }
    if missing := [name for name, present in found.items() if not present]:
        raise BuildError(
            f"It lacks {' and '.join(missing)}, which a sandbox needs. Add that to it, {REBUILD}."
        )


def _arranged(lower: FileTree, workdir: str) -> FileTree:
    tree, place = lower.copy(), lower.real_path(workdir)
    repository = tree.get(place)
    if not isinstance(repository, Folder) or place == "/":
        raise BuildError(f"It has no repository in {workdir}. Set the task's `workdir` to the right folder.")
    if place != REPO_ROOT:
        if place.startswith(f"{REPO_ROOT}/"):
            raise BuildError(
                f"Its repository lies inside {REPO_ROOT}. Set the task's `workdir` to that folder."
            )
        tree.put(REPO_ROOT, repository)
        tree.put(place, symlink(REPO_ROOT))
        for path, file in lower.files(place).items():
            # A relative link that leaves the repository would now lead elsewhere.
            if file.is_symlink and not file.read().startswith(b"/"):
                target = posixpath.normpath(f"{posixpath.dirname(path)}/{os.fsdecode(file.read())}")
                if not f"{target}/".startswith(f"{place}/"):
                    tree.put(REPO_ROOT + path.removeprefix(place), symlink(target))
    for folder in ("/dev", "/proc", "/sys", "/root"):
        tree.make_folder(tree.real_path(folder))
    tree.make_folder(tree.real_path("/tmp")).mode = stat.S_IFDIR | 0o1777
    for member in base.NETWORK_FILES:
        tree.put(f"/{member.path}", File(member.mode, member.data))
    return tree


def _set_up(builder: Builder, image: Image) -> _Environment:
    lower = tree_of(builder.store, image.layers)
    tree = lower.copy()
    with builder.step(image, network=False) as step:
        env = _activated(step, tree, dict(image.env))

        def succeeds(command: str) -> bool:
            return not step.sandbox.run(f"cd / && {command}", timeout=1800, env=env).exit_code

        in_python = any(tree.has(f"{REPO_ROOT}/{x}") for x in _PYTHON_PROJECT) and succeeds(_NAME_PYTHON)
        lacks_pytest = in_python and not succeeds("python -c 'import pytest'")
        has_pip = lacks_pytest and succeeds("python -m pip --version")
        if in_python:
            succeeds(_compile_missing())
        _take_changes(tree, step)
    if lacks_pytest:
        _add_pytest(builder, image, tree, env, has_pip)
    return _Environment(layer=builder.store.add_layer("environment", tree.members_above(lower)), env=env)


def _compile_missing() -> str:
    return f"python -c {shlex.quote(in_sandbox_file('compile_missing.py').decode())}"


def _take_changes(tree: FileTree, step: Step) -> None:
    for entry in step.sandbox.changes():
        if f"{entry.path}/".startswith(tuple(f"{folder}/" for folder in _LEFT_OUT)):
            continue
        # Only additions are kept, so that no installed package can have been changed.
        if not stat.S_ISDIR(entry.mode) and not tree.get(entry.path):
            tree.take_in([entry])


def _activated(step: Step, tree: FileTree, env: dict[str, str]) -> dict[str, str]:
    """What an interactive shell of the image has, since that is where conda, nvm and the like are set up."""
    dump = f"{RUN_DIR}/env"
    step.sandbox.run(f": > {dump}; bash -ic 'env -0 > {dump}'", timeout=120)
    pairs = (pair.partition("=") for pair in step.sandbox.read(dump).decode(errors="replace").split("\0"))
    env |= {name: value for name, _, value in pairs if name.isidentifier()}
    env = {name: value for name, value in env.items() if name not in _OF_ONE_SHELL}
    env["PYTHONDONTWRITEBYTECODE"] = "1"
    prefixes = {f"{REPO_ROOT}/{name}": "VIRTUAL_ENV" for name in (".venv", "venv")}
    if env.get("CONDA_DEFAULT_ENV", "base") == "base":
        prefixes |= {f"/opt/{name}/envs/testbed": "CONDA_PREFIX" for name in ("miniconda3", "conda")}
    prefix = next((prefix for prefix in prefixes if tree.has(f"{prefix}/bin/python")), None)
    if prefix and not env["PATH"].startswith(f"{prefix}/bin:"):
        env |= {"PATH": f"{prefix}/bin:{env['PATH']}", prefixes[prefix]: prefix}
    return env


def _add_pytest(
    builder: Builder, image: Image, tree: FileTree, env: Mapping[str, str], has_pip: bool
) -> None:
    """Every installed package is pinned, so an older pytest is chosen where a newer would upgrade one."""
    settings = {**env, "PIP_INDEX_URL": network.package_index(), "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    settings["PATH"] += f":{TOOLS}/bin"
    try:
        tools = [] if has_pip else [conda_layer(builder, "tools", commands.BUILD_TOOLS, TOOLS).layer]
        with builder.step(image_of([*image.layers, *tools], env)) as step:
            step.run(
                "Adding pytest", f"{_NAME_PYTHON}\n{_ADD_PYTEST}\n{_compile_missing()} || true", settings
            )
            step.mask_logins(settings)
            _take_changes(tree, step)
    except BuildError as error:
        log.warning("The image has no pytest, so tests run only through a row's eval_script. %s", error)

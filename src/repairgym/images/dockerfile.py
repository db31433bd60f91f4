"""Builds a Dockerfile with no daemon. `RUN` runs in our sandboxes, and `COPY` changes the tree on the host.

Each `RUN` is stored by what lies beneath it, so Dockerfiles that begin alike share those layers.
"""

import logging
import os
import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from repairgym.datasets.harbor import Settings, environments_of
from repairgym.errors import BuildError, SetupError
from repairgym.files import content_key, folder_digest
from repairgym.images.build import builder_on
from repairgym.images.built import BuiltImage, ImageConfig, image_tagged
from repairgym.images.container import DOCKER_PATH, check_programs, runnable, set_owner, without_our_layers
from repairgym.images.dockerfile_copy import copy_path, matching_paths, remove_ignored, unpacked_tar
from repairgym.images.dockerfile_syntax import Instruction, expand, expand_document, is_here_document, parse
from repairgym.images.filetree import File, FileTree, Folder, tree_of
from repairgym.images.registry import MAX_LAYERS, pull_with_config
from repairgym.images.steps import Builder, StepRecord
from repairgym.patches.changes import EXECUTABLE, REGULAR
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.guest.wire import MANY_USERS, RUN_DIR, WORKDIR
from repairgym.sandbox.protocol import REPO_ROOT, Backend, Entry, has_users, save_changes
from repairgym.store.home import Store
from repairgym.store.layers import Image, Layer, members_of
from repairgym.store.programs import architecture
from repairgym.store.scratch import Scratch
from repairgym.task import OUR_IMAGES, HarborFolder, Recipe

log = logging.getLogger(__name__)

_WITHOUT_EFFECT = ("CMD", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "ONBUILD", "STOPSIGNAL")
_FLAGS = {
    "FROM": ("platform",),
    "RUN": ("mount", "network"),
    "COPY": ("from", "chmod", "chown", "link"),
    "ADD": ("chmod", "chown", "link"),
}
_MOST_LAYERS = MAX_LAYERS + 2
_SCRIPT = f"{RUN_DIR}/here-document"


class Container(NamedTuple):
    """An image that is ready for a backend, with what its Dockerfile says of how it is run."""

    image: Image
    config: ImageConfig

    @property
    def workdir(self) -> str:
        return self.config.workdir


def environment_keys(given: HarborFolder) -> list[list[str]]:
    """List the keys that each of a task's images may have in the store, the preferred one first."""
    environments = environments_of(given, Settings.read(Path(given.path)))
    return [
        [key for name in dict.fromkeys((image, None)) for key in _keys(x, name, workdir)]
        for x, image, workdir in environments
    ]


def _keys(folder: Path, docker_image: str | None, workdir: str | None) -> list[str]:
    """Give the key of a build that could tell users apart, and that of one that could not."""
    has_dockerfile = (folder / "Dockerfile").exists()
    files = not (docker_image and has_dockerfile) and folder_digest(folder)
    inputs = ("dockerfile", architecture(), docker_image, files, *([] if has_dockerfile else [workdir]))
    return [content_key(inputs, users) for users in ("many", "one")]


def build_environment(
    folder: Path,
    backend: str | Backend = "auto",
    *,
    docker_image: str | None = None,
    workdir: str | None = None,
) -> Container:
    """Import `docker_image`, or else build the Dockerfile in `folder`, unless the store has the result.

    As in Harbor, a folder that has no Dockerfile is copied into `workdir`, or else into that image's own.
    If the image cannot be had, the Dockerfile is built in its place.
    """
    has_dockerfile = (folder / "Dockerfile").exists()

    def make() -> BuiltImage:
        with builder_on(backend) as builder:
            build = _Build(builder, folder)
            stage = build.from_image(docker_image) if docker_image else build.last_stage()
            if not has_dockerfile:
                copy_path(build.context, "/", stage.tree, f"{workdir or stage.config.workdir}/")
            image = build.image_of(stage)
        return BuiltImage(
            image=image, source=docker_image or str(folder), recipe=Recipe(), config=stage.config
        )

    try:
        store, (best, other) = Store.current(), _keys(folder, docker_image, workdir)
        if not (built := store.whole("images", best, BuiltImage, lambda x: x.stored_layers)):
            key = best if has_users(get_backend(backend)) else other
            built = store.once("images", key, BuiltImage, make, lambda x: x.stored_layers)
    except (BuildError, SetupError) as error:
        if not (docker_image and has_dockerfile):
            raise
        log.warning("Building %s, since its image cannot be had. %s", folder / "Dockerfile", error)
        return build_environment(folder, backend)
    assert built.config
    return Container(built.image, built.config)


@dataclass
class _Stage:
    """The state of a build after some instruction."""

    layers: list[Layer] = field(default_factory=list)
    tree: FileTree = field(default_factory=FileTree)
    """The files, with those that were copied in since the last layer."""
    env: dict[str, str] = field(default_factory=dict)
    config: ImageConfig = field(default_factory=ImageConfig)
    arguments: dict[str, str] = field(default_factory=dict)

    @property
    def variables(self) -> dict[str, str]:
        return {"PATH": DOCKER_PATH, **self.arguments, **self.env}

    def path(self, given: str) -> str:
        """Give the absolute form of a path, with any slash at its end."""
        whole = posixpath.join(self.config.workdir, given)
        return "/" + posixpath.normpath(whole).lstrip("/") + "/" * (posixpath.basename(whole) in ("", "."))

    def configure(self, **settings: object) -> None:
        self.config = self.config.model_copy(update=settings)


class _Build:
    """Builds the stages of one Dockerfile that its last stage needs."""

    def __init__(self, builder: Builder, folder: Path) -> None:
        self._builder, self._store, self._folder = builder, builder.store, folder
        platform = {"PLATFORM": f"linux/{architecture()}", "OS": "linux", "ARCH": architecture()}
        self._arguments = {side + x: y for side in ("TARGET", "BUILD") for x, y in platform.items()}
        self._texts: list[list[Instruction]] = []
        self._stages: dict[int, _Stage] = {}
        self._context: FileTree | None = None

    @property
    def context(self) -> FileTree:
        """The folder's files, without those that its .dockerignore names. No symlink leads out of it."""
        if self._context is None:
            self._context = tree = FileTree()
            tree.stack(members_of(self._folder, "", lambda _: False) if self._folder.is_dir() else ())
            if rules := tree.file("/.dockerignore"):
                remove_ignored(tree, rules.read().decode("utf-8-sig", "replace"))
        return self._context

    def last_stage(self) -> _Stage:
        try:
            for instruction in parse((self._folder / "Dockerfile").read_bytes()):
                if instruction.name == "FROM":
                    self._texts.append([instruction])
                elif self._texts:
                    self._texts[-1].append(instruction)
                elif instruction.name == "ARG":
                    self._arguments |= _arguments_of(instruction, self._arguments, self._arguments)
                else:
                    raise BuildError(f"{instruction}: only ARG may come before FROM.")
            if not self._texts:
                raise BuildError("It has no FROM line. Begin it with one.")
            return self._stage(len(self._texts) - 1)
        except BuildError as error:
            raise type(error)(f"{self._folder / 'Dockerfile'}: {error}") from error

    def from_image(self, name: str) -> _Stage:
        if name == "scratch":
            return _Stage()
        built = (name.startswith(f"{OUR_IMAGES}:") and image_tagged(name)) or pull_with_config(name)
        config = built.config or ImageConfig(workdir=REPO_ROOT)
        if config.on_build:
            raise BuildError(f"{name} has ONBUILD instructions, which are not supported. Use another image.")
        layers = without_our_layers(built.image)
        env = {name: value for name, value in built.image.env if name != MANY_USERS}
        return _Stage(layers, tree_of(self._store, layers), env, config)

    def image_of(self, stage: _Stage) -> Image:
        """Store what was copied in, and give the stage as an image that a sandbox can run."""
        check_programs(stage.tree)
        stage.tree.make_folder(stage.tree.real_path(stage.config.workdir))
        if members := list(stage.tree.members_above(lower := tree_of(self._store, stage.layers))):
            self._add(stage, lower, self._store.add_layer("dockerfile", members))
        else:
            stage.tree = lower
        return runnable(self._builder, stage.layers, stage.tree, stage.env, stage.config)

    def _add(self, stage: _Stage, lower: FileTree, layer: Layer) -> None:
        # An overlay takes no folder twice, and the later of two equal layers does all that the earlier did.
        stage.layers = [*(x for x in stage.layers if x.digest != layer.digest), layer]
        if len(stage.layers) > _MOST_LAYERS:
            lower.stack(self._store.members(layer))
            below = tree_of(self._store, kept := stage.layers[: MAX_LAYERS // 2])
            stage.layers = [*kept, self._store.add_layer("dockerfile", lower.members_above(below))]
        stage.tree = tree_of(self._store, stage.layers)

    def _stage(self, number: int) -> _Stage:
        if number not in self._stages:
            opening, *rest = self._texts[number]
            stage = _Stage()
            for instruction in (opening, *rest):
                try:
                    stage = self._follow(instruction, stage, number)
                except BuildError as error:
                    raise type(error)(f"{instruction}: {error}") from error
            self._stages[number] = stage
        return self._stages[number]

    def _named(self, name: str, before: int) -> _Stage:
        """Give a copy of the earlier stage of this name or number, or else start from that image."""
        for number, (opening, *_) in enumerate(self._texts[:before]):
            if name.lower() in (str(number), *map(str.lower, opening.words[2:])):
                found = self._stage(number)
                return replace(
                    found, tree=found.tree.copy(), env=dict(found.env), arguments=dict(found.arguments)
                )
        return self.from_image(name)

    def _follow(self, instruction: Instruction, stage: _Stage, number: int) -> _Stage:
        name, variables = instruction.name, self._arguments if instruction.name == "FROM" else stage.variables
        if name in _WITHOUT_EFFECT:
            return stage
        flags = [(flag, expand(value, variables)) for flag, value in instruction.flags]
        if unknown := [flag for flag, _ in flags if flag not in _FLAGS.get(name, ())]:
            raise BuildError(f"--{unknown[0]} is not supported. Write the instruction without it.")
        if not instruction.value:
            raise BuildError("It has no arguments. Add them.")
        match name:
            case "FROM":
                own = variables["BUILDPLATFORM"]
                if not (platform := dict(flags).get("platform") or own).startswith(own):
                    raise BuildError(f"It is for {platform}. Use a matching machine.")
                return self._named(expand(instruction.words[0], variables), number)
            case "ARG":
                stage.arguments |= _arguments_of(instruction, variables, self._arguments)
            case "ENV":
                stage.env |= _pairs_of(instruction, variables)
            case "WORKDIR":
                stage.configure(workdir=stage.path(expand(instruction.value, variables)).rstrip("/") or "/")
                stage.tree.make_folder(stage.tree.real_path(stage.config.workdir))
            case "VOLUME":
                for path in instruction.as_json or instruction.words:
                    stage.tree.make_folder(stage.tree.real_path(stage.path(expand(path, variables))))
            case "USER":
                stage.configure(user=expand(instruction.value, variables))
            case "SHELL":
                if not instruction.as_json:
                    raise BuildError('Give a JSON list, such as ["/bin/bash", "-c"].')
                stage.configure(shell=tuple(instruction.as_json))
            case "ENTRYPOINT":
                stage.configure(entrypoint=tuple(_command_of(instruction, stage)))
            case "COPY" | "ADD":
                self._copy_in(instruction, dict(flags), stage, number)
            case "RUN":
                self._run(instruction, flags, stage, number)
            case _:
                raise BuildError("There is no such instruction. Correct it.")
        return stage

    def _source(self, name: str | None, number: int) -> FileTree:
        return self._named(name, number).tree if name else self.context

    def _copy_in(
        self, instruction: Instruction, flags: Mapping[str, str], stage: _Stage, number: int
    ) -> None:
        *words, last = instruction.as_json or instruction.words
        if not words:
            raise BuildError("Give a source and a destination.")
        if not re.fullmatch(r"[0-7]{0,4}", chmod := flags.get("chmod", "")):
            raise BuildError(f"--chmod={chmod} is not supported. Give the mode in octal.")
        mode, variables = int(chmod, 8) if chmod else None, stage.variables
        target, tree = stage.path(expand(last, variables)), self._source(flags.get("from"), number)
        sources = []
        for document in instruction.documents:
            (inline := FileTree()).put(
                path := f"/{document.name}", File(REGULAR, expand_document(document, variables).encode())
            )
            sources.append((inline, path))
        for pattern in (expand(word, variables) for word in words if not is_here_document(word)):
            if re.match(r"(https?|git)://|git@", pattern):
                raise BuildError("A source on the network is not supported. Fetch it in a RUN instruction.")
            if not (found := matching_paths(tree, pattern)) and not re.search(r"[*?[]", pattern):
                raise BuildError(f"There is no {pattern}. Add it, or take it out of .dockerignore.")
            sources += [(tree, path) for path in found]
        target += "/" * (len(sources) > 1)
        copied: dict[str, int] = {}
        with Scratch.current().temporary_folder() as folder:
            for source, path in sources:
                if instruction.name == "ADD" and (unpacked := unpacked_tar(source, path, folder)):
                    source, path = unpacked, "/"
                copied |= copy_path(source, path, stage.tree, target, mode)
        # The modes of a checkout depend on its user's umask, so only a given one may let others write.
        modes = {path: x if chmod else x & ~0o022 for path, x in copied.items()}
        set_owner(stage.tree, modes, flags.get("chown", ""))

    def _run(
        self, instruction: Instruction, flags: Sequence[tuple[str, str]], stage: _Stage, number: int
    ) -> None:
        image, is_online = self.image_of(stage), dict(flags).get("network") != "none"
        lower, mounted = stage.tree, stage.tree.copy()
        targets = [self._mount(x, mounted, stage, number) for flag, x in flags if flag == "mount"]
        entries = [entry.loaded() for entry in mounted.entries_above(lower)]
        command, program = _command_of(instruction, stage), instruction.documents[:1]
        if program and is_here_document(instruction.value) and program[0].text.startswith("#!"):
            command = [_SCRIPT]
            entries.append(Entry(_SCRIPT, EXECUTABLE, 0, program[0].text.encode()))
        env = stage.arguments | dict(image.env)

        def make() -> StepRecord:
            with self._builder.step(image, network=is_online) as step:
                step.sandbox.apply(entries)
                settings = step.package_settings() if is_online else {}
                step.run(
                    f"Running line {instruction.line} of the Dockerfile",
                    f"exec {shlex.join(command)}",
                    settings | env,
                )
                step.mask_logins()
                changes = save_changes(step.sandbox)
            (tree := lower.copy()).apply_exactly(changes)
            for target in targets:
                tree.remove(target)
                if before := lower.get(target):
                    tree.put(target, before)
            return StepRecord(layer=self._store.add_layer("dockerfile", tree.members_above(lower)))

        given = [(x.path, x.mode, content_key(os.fsdecode(x.data))) for x in entries]
        inputs = ("run", image.id, command, stage.arguments, is_online, targets, given)
        self._add(stage, lower, self._builder.once(inputs, make).layer)

    def _mount(self, text: str, tree: FileTree, stage: _Stage, number: int) -> str:
        """Put what a mount shows into `tree`, and give its place. A cache is empty each time."""
        options = {name: value for name, _, value in (x.partition("=") for x in text.split(","))}
        kind = options.get("type", "bind")
        given = options.get("target") or options.get("dst") or options.get("destination")
        if kind not in ("bind", "cache", "tmpfs") or not given:
            raise BuildError(
                f"--mount={text} is not supported. Use the type bind, cache or tmpfs, and a target."
            )
        node: File | Folder | None = Folder()
        if kind == "bind":
            source, path = (
                self._source(options.get("from"), number),
                options.get("source") or options.get("src"),
            )
            if not (node := source.get(source.real_path(path or "/"))):
                raise BuildError(f"There is no {path} to mount. Add it.")
        assert node
        tree.put(target := tree.real_path(stage.path(given)), node)
        return target


def _command_of(instruction: Instruction, stage: _Stage) -> list[str]:
    if (listed := instruction.as_json) is not None:
        return listed
    if is_here_document(instruction.value) and len(instruction.words) == 1 and instruction.documents:
        return [*stage.config.shell, instruction.documents[0].text]
    bodies = (f"\n{document.text}{document.name}" for document in instruction.documents)
    return [*stage.config.shell, instruction.value + "".join(bodies)]


def _arguments_of(
    instruction: Instruction, variables: Mapping[str, str], outer: Mapping[str, str]
) -> dict[str, str]:
    """Read `ARG`. A name with no default takes the value that it was given before the first stage."""
    found = {}
    for name, equals, value in (word.partition("=") for word in instruction.words):
        if equals or name in outer:
            found[name] = expand(value, variables) if equals else outer[name]
    return found


def _pairs_of(instruction: Instruction, variables: Mapping[str, str]) -> dict[str, str]:
    """Read `ENV`, as `NAME=VALUE ...` or as `NAME VALUE`."""
    first = instruction.words[0]
    if "=" not in first:
        return {first: expand(instruction.value.removeprefix(first).strip(), variables)}
    if odd := [word for word in instruction.words if "=" not in word]:
        raise BuildError(f"{odd[0]} has no value. Write NAME=VALUE, with quotes around spaces.")
    pairs = (word.partition("=") for word in instruction.words)
    return {expand(name, variables): expand(value, variables) for name, _, value in pairs if name != WORKDIR}

"""Moves built images to another machine's store, through a file or a registry.

The file is a tar archive: an index, and then each layer's manifest after the chunks that are new with it.
A registry gets two tags for an image. One is an ordinary image. The other adds what only grading may see.
"""

import hashlib
import io
import json
import logging
import os
import re
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Annotated, Any, Literal

from pydantic import BaseModel, RootModel, StringConstraints

from repairgym.datasets.outputs import Output, name_from
from repairgym.datasets.sources import without_implied_image
from repairgym.datasets.tasks import TaskSource, load_tasks
from repairgym.errors import BuildError, InputError
from repairgym.images import registry
from repairgym.images.build import image_key, revision_of, without_edits
from repairgym.images.built import BuiltImage, ImageResult
from repairgym.images.dockerfile import environment_keys
from repairgym.images.filetree import decompressed_layer
from repairgym.images.published import import_key
from repairgym.store.contents import DIGEST, LARGEST_CHUNK, compressed, decompressed
from repairgym.store.disk import explaining_disk_errors
from repairgym.store.home import LARGEST_MANIFEST, Store
from repairgym.store.layers import Chunks, Layer, Member, StoreDamaged, members_in, reading, tar_blocks
from repairgym.store.programs import architecture
from repairgym.store.scratch import Scratch
from repairgym.task import Task
from repairgym.versions import FORMAT_VERSION, FormatVersion, parse_stored

log = logging.getLogger(__name__)

_INDEX = "index.json.zst"
_LABEL = "repairgym.record"
_RECORD_TAG = "record-"
_OCI = "application/vnd.oci.image"
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, EOFError)
_Key = Annotated[str, StringConstraints(pattern=f"^{DIGEST.pattern}$")]
_Fields = RootModel[dict[str, Any]]


class _Record(BaseModel):
    """All that a store needs, beside the layers, to play a task without building it."""

    repairgym_format: FormatVersion = FORMAT_VERSION
    key: _Key
    built: BuiltImage
    fixes: dict[_Key, dict[str, Any]]
    """The patches and test lists that were worked out for `release_fix` tasks on this image."""


class _Index(BaseModel):
    repairgym_format: FormatVersion = FORMAT_VERSION
    kind: Literal["repairgym images"]
    records: list[_Record]


def _keys(task: Task) -> list[str]:
    """List the keys that the task's image may have, the preferred one first."""
    if not task.published_image:
        return [image_key(task, revision_of(task))]
    from_source = without_implied_image(task)
    return [import_key(task), *([] if from_source is task else _keys(from_source))]


def _keys_by_name(tasks: Iterable[Task]) -> dict[str, list[str]]:
    """List the keys for each task's id. A Harbor task's verifier may have an image of its own too."""
    found: dict[str, list[str]] = {}
    for task in (x for x in tasks if not x.similarity_only):
        keys = environment_keys(task.harbor) if task.harbor else [_keys(task)]
        found |= dict(zip((task.instance_id, f"{task.instance_id} (verifier)"), keys, strict=False))
    return found


def _record_of(store: Store, keys: Iterable[str]) -> _Record | None:
    for key in keys:
        if built := store.whole("images", key, BuiltImage, lambda built: built.stored_layers):
            found = ((x, store.get(_fixes(built), x, _Fields)) for x in store.keys(_fixes(built)))
            fixes = {
                name: {x: value for x, value in fields.root.items() if not x.startswith("repairgym_")}
                for name, fields in found
                if fields
            }
            return _Record(key=key, built=built, fixes=fixes)
    return None


def _fixes(built: BuiltImage) -> str:
    return f"results/{built.image.id}/fixes"


def _records_of(store: Store, tasks: Iterable[Task]) -> dict[str, _Record]:
    """Give each task's record by its id. Raises if any task is not built."""
    found = {name: _record_of(store, keys) for name, keys in _keys_by_name(tasks).items()}
    if absent := [name for name, record in found.items() if not record]:
        raise InputError(
            f"{len(absent)} of {len(found)} tasks are not built, first {absent[0]}. "
            "Run `repairgym build` on them, with the same --rebuild or --repos."
        )
    if not found:
        raise InputError("None of these tasks has an image. Give tasks that have tests.")
    return {name: record for name, record in found.items() if record}


# Writing a file.


def save_images(tasks: TaskSource, *, out: str | os.PathLike[str], overwrite: bool = False) -> dict[str, str]:
    """Write the built tasks' images to one file for `load_images`, and return the tags by instance id.

    What the images have in common is written once.
    """
    store, selected, path = Store.current(), load_tasks(tasks), Path(out).expanduser()
    by_id = _records_of(store, selected)
    # With the build beneath an injected bug, further bugs in that snapshot need no build either.
    with_bugs = {(x.image, x.source, x.repo, x.base_commit): x for x in selected if x.bug_patch}
    plain = filter(None, (_record_of(store, _keys(without_edits(x))) for x in with_bugs.values()))
    records = {record.key: record for record in (*by_id.values(), *plain)}
    job = ("images save", name_from(path, selected), sorted(by_id))
    with (
        Output(path, job, inputs=[selected], overwrite=overwrite).replacing() as [partial],
        tarfile.open(partial, "w", format=tarfile.GNU_FORMAT) as archive,
    ):
        index = _Index(kind="repairgym images", records=list(records.values()))
        _add(archive, _INDEX, compressed(index.model_dump_json().encode()))
        written: set[str] = set()
        for layer in {x.digest: x for each in records.values() for x in each.built.stored_layers}.values():
            _add_layer(archive, store, layer, written)
    return {name: record.built.image.tag for name, record in by_id.items()}


def _add(archive: tarfile.TarFile, name: str, data: bytes) -> None:
    (info := tarfile.TarInfo(name)).size = len(data)
    archive.addfile(info, io.BytesIO(data))


def _add_layer(archive: tarfile.TarFile, store: Store, layer: Layer, written: set[str]) -> None:
    for member in store.members(layer):
        if isinstance(data := member.data, Chunks):
            for digest in data.digests:
                if digest not in written:
                    written.add(digest)
                    _add(archive, f"contents/{digest}", compressed(data._replace(digests=[digest]).read()))
    with reading(path := store.layer_file(layer)) as file:
        (info := tarfile.TarInfo(f"layers/{path.name}")).size = os.fstat(file.fileno()).st_size
        archive.addfile(info, file)


# Pushing to a registry.


def push_images(
    tasks: TaskSource, repository: str, *, on_result: Callable[[ImageResult], object] | None = None
) -> dict[str, str]:
    """Push the built tasks' images to `repository`, as in REGISTRY/NAME. Return their names by instance id.

    Any container runtime can run those, and `load_images` brings them into another store. An image that the
    registry has already is passed over.
    """
    store, repository = Store.current(), _checked_repository(repository)
    records, scratch = _records_of(store, load_tasks(tasks)), Scratch.current()
    names: dict[str, str] = {}
    with (
        explaining_disk_errors(scratch.root, "REPAIRGYM_SCRATCH"),
        scratch.temporary_folder() as folder,
        _naming(f"Cannot push to {repository}."),
    ):
        layout, tags, pushed = _Layout(store, folder), list[str](), set[str]()
        with suppress(BuildError):  # Some registries refuse to list a repository that is yet to be made.
            tags = registry.tags_of(repository, folder)
        for instance_id, record in records.items():
            tag = record.built.image.tag.partition(":")[2]
            names[instance_id] = f"{repository}:{tag}"
            if record.key not in pushed and not _is_there(record, repository, tags, folder):
                layout.hold(record.built.stored_layers)
                layout.push(record, names[instance_id], with_secrets=False)
                layout.push(record, f"{repository}:{_RECORD_TAG}{record.key}", with_secrets=True)
            pushed.add(record.key)
            if on_result:
                on_result(ImageResult(instance_id, names[instance_id]))
    return names


def _is_there(record: _Record, repository: str, tags: Sequence[str], folder: Path) -> bool:
    wanted = (record.built.image.tag.partition(":")[2], f"{_RECORD_TAG}{record.key}")
    if not all(tag in tags for tag in wanted):
        return False
    return registry.labels_of(f"{repository}:{wanted[1]}", folder).get(_LABEL) == record.model_dump_json()


def _checked_repository(name: str) -> str:
    repository = name.removeprefix("docker://")
    host, _, path = repository.partition("/")
    # A bare name would send the hidden tests to Docker Hub.
    names_host = not (registry.is_on_docker_hub(repository) or re.match(r"\.|oci:|\w+-archive:", host))
    if not (names_host and path and registry.is_image_name(repository)) or re.search("[:@]", path):
        raise InputError(
            f"{name!r} is no repository. Write REGISTRY/NAME in lower case and without a tag, "
            "such as registry.example.org/team/tasks."
        )
    return repository


@contextmanager
def _naming(job: str) -> Iterator[None]:
    try:
        yield
    except BuildError as error:
        raise type(error)(f"{job} {str(error).replace(f', {registry.REBUILD}', '')}") from error


class _Layout:
    """An OCI image layout for skopeo to read. It holds one image's layers at a time."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self._folder, self._blobs = store, folder, folder / "outgoing/blobs/sha256"
        self._blobs.mkdir(parents=True)
        (folder / "outgoing/oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def hold(self, layers: Iterable[Layer]) -> None:
        wanted = {layer.digest: layer for layer in layers}
        for blob in list(self._blobs.iterdir()):
            if not wanted.pop(blob.name, None):
                blob.unlink()
        for digest, layer in wanted.items():
            with (self._blobs / digest).open("wb") as file:
                file.writelines(tar_blocks(self._store.members(layer)))

    def push(self, record: _Record, name: str, *, with_secrets: bool) -> None:
        from repairgym.sandbox.docker import image_config

        config, layers = image_config(record.built.image), record.built.image.layers
        if with_secrets:
            layers = record.built.stored_layers
            config["config"]["Labels"] = {_LABEL: record.model_dump_json()}
            config["rootfs"]["diff_ids"] = [f"sha256:{layer.digest}" for layer in layers]
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{_OCI}.manifest.v1+json",
            "config": self._document("config.v1+json", config),
            "layers": [self._descriptor("layer.v1.tar", layer.digest) for layer in layers],
        }
        index = {"schemaVersion": 2, "manifests": [self._document("manifest.v1+json", manifest)]}
        (self._folder / "outgoing/index.json").write_text(json.dumps(index))
        registry.push("oci:outgoing", name, self._folder)

    def _document(self, kind: str, document: object) -> dict[str, object]:
        digest = hashlib.sha256(data := json.dumps(document).encode()).hexdigest()
        (self._blobs / digest).write_bytes(data)
        return self._descriptor(kind, digest)

    def _descriptor(self, kind: str, digest: str) -> dict[str, object]:
        size = (self._blobs / digest).stat().st_size
        return {"mediaType": f"{_OCI}.{kind}", "digest": f"sha256:{digest}", "size": size}


# Loading from either.


def load_images(source: str | os.PathLike[str], *, tasks: TaskSource | None = None) -> list[str]:
    """Bring images into the store from a file of `save_images` or a repository of `push_images`.

    Returns their tags. With `tasks`, only those tasks' images are loaded. Every layer is checked against its
    digest. A task that the store has built already keeps its own image.
    """
    store, scratch, name = Store.current(), Scratch.current(), os.fspath(source)
    wanted = None
    if tasks is not None:
        wanted = _keys_by_name(load_tasks(tasks))
    is_named_like_a_file = not isinstance(source, str) or name.endswith((".tar", ".gz"))
    is_file = is_named_like_a_file or os.path.lexists(os.path.expanduser(name))
    if not is_file:
        try:
            name = _checked_repository(name)
        except InputError:
            raise InputError(
                f"{name}: there is no such file. Give a file from `repairgym images save`, or REGISTRY/NAME."
            ) from None
    with (
        store.without_pruning(),
        explaining_disk_errors(scratch.root, "REPAIRGYM_SCRATCH"),
        scratch.temporary_folder() as folder,
    ):
        records = (_from_file if is_file else _from_registry)(store, name, wanted, folder)
        return list(dict.fromkeys(_keep(store, record) for record in records))


_Wanted = Mapping[str, Sequence[str]] | None
"""The keys that each wanted task's image may have. None asks for every image."""


def _chosen(source: str, keys: Sequence[str], wanted: _Wanted) -> set[str]:
    present = set(keys)
    if wanted is None:
        return present
    if absent := [name for name, each in wanted.items() if present.isdisjoint(each)]:
        raise InputError(
            f"{source} lacks the images of {len(absent)} of {len(wanted)} tasks, first {absent[0]}. Give "
            "--rebuild or --repos and REPAIRGYM_BASE_IMAGE as they were for the build, or choose other tasks."
        )
    return present.intersection(key for each in wanted.values() for key in each)


def _check_record(source: str, record: _Record) -> None:
    if not all(DIGEST.fullmatch(layer.digest) for layer in record.built.stored_layers):
        raise ValueError("a layer's name is no digest")
    if (processor := record.built.image.architecture) != architecture():
        raise InputError(
            f"{source} has images for {processor}, but this machine is {architecture()}. Build them here."
        )


def _keep(store: Store, record: _Record) -> str:
    """Store a record whose layers have been loaded, and give the tag that its task now has."""
    own = store.whole("images", record.key, BuiltImage, lambda built: built.stored_layers)
    if own and own.image != record.built.image:
        log.warning(
            "%s keeps the image that was built here. To replace it, prune %s and load again.",
            *(own.source, own.image.tag),
        )
        return own.image.tag
    for key, fields in record.fixes.items():
        store.put(_fixes(record.built), key, _Fields(fields))
    store.put("images", record.key, record.built)
    return record.built.image.tag


def _store_layer(store: Store, layer: Layer, members: Iterable[Member]) -> None:
    if store.add_layer(layer.role, members) != layer:
        raise ValueError(f"the layer {layer.digest[:12]} does not match its digest")


def _members_of_tar(tar: IO[bytes], folder: Path) -> list[Member]:
    with (folder / "layer.tar").open("wb") as file:
        shutil.copyfileobj(tar, file)
    return members_in(folder / "layer.tar")


def _from_file(store: Store, name: str, wanted: _Wanted, folder: Path) -> list[_Record]:
    try:
        file = open(os.path.expanduser(name), "rb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}. Give a file from `repairgym images save`.") from None
    try:
        with file, tarfile.open(fileobj=file, mode="r|*") as archive:
            return _read_archive(store, archive, name, wanted, folder)
    except (*_MALFORMED, tarfile.TarError, zlib.error, BuildError, StoreDamaged) as error:
        cause = "a layer's files are not all there" if isinstance(error, StoreDamaged) else error
        raise InputError(
            f"{name}: this is damaged, or no file from `repairgym images save` ({str(cause)[:200]}). "
            "Save or copy it again."
        ) from None


def _read_archive(
    store: Store, archive: tarfile.TarFile, name: str, wanted: _Wanted, folder: Path
) -> list[_Record]:
    def opened(info: tarfile.TarInfo) -> IO[bytes]:
        if not (info.isfile() and (file := archive.extractfile(info))):
            raise ValueError(f"{info.name} is no file")
        return file

    if not (first := archive.next()) or first.name != _INDEX:
        raise ValueError(f"it does not start with {_INDEX}")
    if (index := decompressed(opened(first).read(LARGEST_MANIFEST), LARGEST_MANIFEST)) is None:
        raise ValueError("its index does not match its checksum")
    records = _Index.model_validate(parse_stored(index, name)).records
    chosen = _chosen(name, [record.key for record in records], wanted)
    records = [record for record in records if record.key in chosen]
    for record in records:
        _check_record(name, record)
    lacking = {x.digest: x for each in records for x in each.built.stored_layers if not store.has_layers([x])}
    while info := archive.next():
        kind, _, digest = info.name.partition(".")[0].partition("/")
        if kind == "contents":  # Any later layer may need it.
            chunk = decompressed(opened(info).read(2 * LARGEST_CHUNK), LARGEST_CHUNK)
            with explaining_disk_errors(store.root, "REPAIRGYM_HOME"), store.contents.adding() as put:
                if chunk is None or put(chunk) != digest:
                    raise ValueError(f"{info.name} does not match its digest")
        elif kind == "layers" and (layer := lacking.pop(digest, None)):
            if info.name.endswith(".tar"):
                members = _members_of_tar(opened(info), folder)
            else:
                members = store.read_manifest(opened(info).read(LARGEST_MANIFEST), layer, folder / "manifest")
            _store_layer(store, layer, members)
    if lacking:
        raise ValueError(f"it ends before the layer {next(iter(lacking))[:12]}")
    return records


def _from_registry(store: Store, repository: str, wanted: _Wanted, folder: Path) -> Iterator[_Record]:
    with _naming(f"Cannot load from {repository}."):
        tags = registry.tags_of(repository, folder)
        keys = [tag.removeprefix(_RECORD_TAG) for tag in tags if tag.startswith(_RECORD_TAG)]
        if not keys:
            raise InputError(f"{repository} has no image from `repairgym images push`. Check its name.")
        for key in sorted(_chosen(repository, keys, wanted)):
            name = f"{repository}:{_RECORD_TAG}{key}"
            log.info("Loading %s", name)
            with Scratch.current().temporary_folder() as own:
                try:
                    yield _pull_record(store, name, key, own)
                except (*_MALFORMED, tarfile.TarError, zlib.error) as error:
                    raise BuildError(f"{name} is damaged ({str(error)[:200]}). Push it again.") from None


def _pull_record(store: Store, name: str, key: str, folder: Path) -> _Record:
    source = registry.through_skopeo(name, folder)
    record = _Record.model_validate(parse_stored(source.labels[_LABEL], name))
    _check_record(name, record)
    layers = record.built.stored_layers
    if record.key != key or len(layers) != len(source.layers):
        raise ValueError("its record is another image's")
    lacking = [number for number, layer in enumerate(layers) if not store.has_layers([layer])]
    with source.download(lacking) as open_layer:
        for number in lacking:
            with open_layer(number) as blob:
                _store_layer(store, layers[number], _members_of_tar(decompressed_layer(blob), folder))
    return record

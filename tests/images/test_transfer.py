"""Built tasks reach another store through a file or a registry, and are played there with no build."""

import gzip
import io
import json
import random
import secrets
import shutil
import subprocess
import tarfile

import pytest
from publishing import entry, tar_of

import repairgym
from repairgym import BuildError, InputError
from repairgym.datasets.tasks import write_tasks
from repairgym.harness.prepare import prepare
from repairgym.images.build import image_key
from repairgym.images.built import BuiltImage, withhold
from repairgym.images.registry import find_skopeo
from repairgym.images.steps import image_of
from repairgym.patches.changes import Blob
from repairgym.sandbox.native import find_bubblewrap
from repairgym.store.contents import compressed, decompressed
from repairgym.store.home import Store
from repairgym.store.layers import Member

from projects import cli
from stores import as_first_release, tar_of_layer

SAME = random.Random(0).randbytes(200_000)


@pytest.fixture
def move_to(tmp_path, monkeypatch):
    programs = Store.current().root / "programs"
    find_skopeo()

    def move_to(name):
        monkeypatch.setenv("REPAIRGYM_HOME", str(tmp_path / name))
        Store.current().root.mkdir(parents=True, exist_ok=True)
        if not (link := Store.current().root / "programs").exists():
            link.symlink_to(programs)
        return Store.current()

    return move_to


def pretend_built(number, source=b"source"):
    """A task whose image has a large file in common with the others', and a hidden test."""
    store = Store.current()
    task = repairgym.Task(
        instance_id=f"t{number}", problem_statement="?", repo="a/b", base_commit=f"{number:040}"
    )
    files = [Member("same", 0o100644, SAME), Member("own", 0o100644, b"%b %d" % (source, number))]
    base = store.add_layer("system", [Member("sh", 0o100755, b"#!")])
    image = image_of([base, store.add_layer("snapshot", files)])
    hidden = withhold(store, {"/testbed/test_hidden.py": Blob(b"secret %d" % number)})
    built = BuiltImage(image=image, source=f"a/b@{number}", recipe=repairgym.Recipe(), withheld=hidden)
    store.put("images", image_key(task, task.base_commit), built)
    return task


def everything(store):
    records = {key: store.get("images", key, BuiltImage) for key in store.keys("images")}
    return {key: (x, [tar_of_layer(layer, store) for layer in x.stored_layers]) for key, x in records.items()}


@pytest.fixture
def tasks(move_to):
    move_to("sender")
    return [pretend_built(number) for number in range(3)]


@pytest.fixture
def saved(tasks, tmp_path):
    repairgym.save_images(tasks, out=(file := tmp_path / "images.tar"))
    return file


@pytest.fixture(params=["file", "registry"])
def send(request, tmp_path):
    def send(tasks):
        if request.param == "file":
            repairgym.save_images(tasks, out=(file := tmp_path / "sent.tar"))
            return file
        repository = f"{request.getfixturevalue('registry').address}/team/{secrets.token_hex(4)}"
        repairgym.push_images(tasks, repository)
        return repository

    return send


@pytest.mark.parametrize("is_old", [False, True], ids=["manifests", "tar files"])
def test_all_images_or_the_chosen_ones_arrive_whole(tasks, send, move_to, is_old):
    expected = everything(sender := Store.current())
    if is_old:
        as_first_release(sender, *sender.layers())
    source, receiver = send(tasks), move_to("receiver")
    assert len(repairgym.load_images(source, tasks=tasks[1:2])) == 1
    assert [x.source for x in repairgym.list_images().images] == ["a/b@1"]
    assert len(set(repairgym.load_images(source))) == 3
    assert everything(receiver) == expected
    other = tasks[0].model_copy(update={"instance_id": "other", "base_commit": "f" * 40})
    with pytest.raises(InputError, match="lacks the images of 1 of 2 tasks, first other"):
        repairgym.load_images(source, tasks=[tasks[0], other])


def test_a_task_that_was_built_here_keeps_its_image(saved, move_to, caplog):
    receiver = move_to("receiver")
    pretend_built(1, b"built here")
    before = everything(receiver)
    repairgym.load_images(saved)
    assert before.items() <= everything(receiver).items()
    assert (len(receiver.keys("images")), "a/b@1 keeps the image that was built here" in caplog.text) == (
        3,
        True,
    )


def test_a_file_holds_what_its_images_share_once_and_may_be_compressed(saved, move_to):
    assert len(SAME) < saved.stat().st_size < 1.2 * len(SAME)
    (packed := saved.with_suffix(".tar.gz")).write_bytes(gzip.compress(saved.read_bytes()))
    move_to("receiver")
    assert len(repairgym.load_images(packed)) == 3


def test_a_damaged_file_is_refused_or_gives_the_same_images(saved, move_to):
    whole, expected, rng, refused = saved.read_bytes(), everything(Store.current()), random.Random(0), 0
    used = [at for at, byte in enumerate(whole) if byte and not 8_000 < at < len(SAME)]
    for number, at in enumerate(rng.sample(used, 60)):
        damaged = whole[:at] + (b"" if number % 3 == 0 else bytes([whole[at] ^ 1]) + whole[at + 1 :])
        saved.write_bytes(damaged)
        receiver = move_to(f"receiver{number}")
        try:
            repairgym.load_images(saved)
        except InputError:
            refused += 1
            assert not receiver.keys("images")
        else:
            assert everything(receiver) == expected
        assert saved.read_bytes() == damaged
    assert refused > 50


def test_a_manifest_cannot_claim_another_layers_digest(saved, move_to):
    def forged(info, data):
        if info.name.startswith("layers/"):
            data = compressed(decompressed(data, 1 << 20).replace(b'"own"', b'"sitecustomize.py"'))
        return entry(info.name, data)

    with tarfile.open(fileobj=io.BytesIO(saved.read_bytes())) as archive:
        saved.write_bytes(tar_of(*(forged(info, archive.extractfile(info).read()) for info in archive)))
    move_to("receiver")
    with pytest.raises(InputError, match="does not match its digest"):
        repairgym.load_images(saved)


def test_what_cannot_be_sent_or_loaded_is_explained(tasks, saved, tmp_path, registry, monkeypatch):
    unbuilt = tasks[0].model_copy(update={"instance_id": "new", "base_commit": "f" * 40})
    (tmp_path / "docker.tar").write_bytes(tar_of(entry("manifest.json", b"[]")))
    for job, cause in (
        (lambda: repairgym.save_images([*tasks, unbuilt], out=tmp_path / "x"), "1 of 4 tasks are not built"),
        (lambda: repairgym.push_images(tasks, "team/tasks"), "Write REGISTRY/NAME"),
        (lambda: repairgym.push_images(tasks, f"{registry.address}/tasks:1"), "without a tag"),
        (lambda: repairgym.load_images("absent"), "there is no such file"),
        (lambda: repairgym.load_images("out.d/absent.tar"), "No such file"),
        (lambda: repairgym.load_images(str(tmp_path)), "Is a directory"),
        (lambda: repairgym.load_images(tmp_path / "docker.tar"), "no file from `repairgym images save`"),
        (lambda: repairgym.load_images(f"{registry.address}/absent"), "has no image from"),
    ):
        with pytest.raises(InputError, match=cause):
            job()
    with pytest.raises(
        BuildError, match=r"Cannot push to 127.0.0.1:1/x. The registry cannot be reached"
    ) as caught:
        repairgym.push_images(tasks, "127.0.0.1:1/x")
    assert "--rebuild" not in str(caught.value)
    monkeypatch.setattr("repairgym.images.transfer.architecture", lambda: "riscv64")
    with pytest.raises(InputError, match="but this machine is riscv64"):
        repairgym.load_images(saved)


def test_the_image_to_run_has_no_hidden_file_and_a_second_push_sends_nothing(tasks, registry, tmp_path):
    def uploads():
        return (registry.folder / "log").read_text().count('"PUT /v2/team/again/')

    names = repairgym.push_images(tasks, f"{registry.address}/team/again")
    copy = [find_skopeo(), "--insecure-policy", "copy", "-q", "--src-tls-verify=false", "--dest-decompress"]
    subprocess.run([*copy, f"docker://{names['t1']}", f"dir:{tmp_path}/pulled"], check=True)
    pulled = b"".join(file.read_bytes() for file in (tmp_path / "pulled").iterdir())
    assert (b"source 1" in pulled, b"secret" in pulled) == (True, False)
    before = uploads()
    assert repairgym.push_images(tasks, f"{registry.address}/team/again") == names
    assert uploads() == before > 0


@pytest.mark.parametrize("way", ["file", pytest.param("registry", marks=pytest.mark.thorough)])
def test_a_starter_task_is_played_offline_in_an_empty_store(way, tmp_path, request):
    chosen = repairgym.load_tasks("starter", ids=["sqlparse-0.4.4-deepcopy"])
    write_tasks(chosen, tasks := tmp_path / "tasks.jsonl")
    tag = prepare(chosen[0]).image.tag
    if way == "file":
        cli("images", "save", tasks, "--out", source := tmp_path / "images.tar")
    else:
        source = f"{request.getfixturevalue('registry').address}/team/starter"
        assert tag.partition(":")[2] in cli("images", "push", tasks, source).stdout
    env = {"REPAIRGYM_HOME": str(tmp_path / "home")}
    programs = Store.current().root / "programs"
    shutil.copytree(programs, tmp_path / "home/store-v1/programs", symlinks=True)
    assert cli("images", "load", source, "--tasks", tasks, env=env).stdout == "Loaded 1 images.\n"
    offline = [find_bubblewrap(), "--dev-bind", "/", "/", "--unshare-net"]
    played = cli(
        "rollout", tasks, "--policy", "reference", "--out", tmp_path / "run", env=env, prefix=offline
    )
    assert "resolved, reward 1.000" in played.stderr
    assert [x["tag"] for x in json.loads(cli("images", "list", "--json", env=env).stdout)["images"]] == [tag]

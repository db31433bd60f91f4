import shutil

import pytest
from stored.reading import VERSIONS
from stored.write import served_from, toy

from projects import git


@pytest.fixture(scope="session", params=VERSIONS, ids=lambda folder: folder.name)
def original(request):
    """A version's samples, as they were written."""
    return request.param


@pytest.fixture(scope="session")
def clone(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    git(folder, "clone", "-q", original / "calc.bundle", ".")
    return folder


@pytest.fixture(autouse=True)
def sample(original, clone, tmp_path, monkeypatch):
    """Each test works in a copy, which is therefore also a folder that has been moved."""
    folder = shutil.copytree(original, tmp_path / "moved", symlinks=True)
    monkeypatch.chdir(folder)
    for name, value in served_from(clone).items():
        monkeypatch.setenv(name, value)
    return folder


@pytest.fixture
def moved_task(sample, clone):
    """The sample's task, from a clone in another place."""
    return toy().model_copy(update={"source": str(clone)})

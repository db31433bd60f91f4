import pytest

from repairgym.envs.tools.tool import Workspace
from repairgym.envs.toolset import make_toolset


def _caller(toolset, workspace):
    def call(name, **arguments):
        return make_toolset(toolset).act({"name": name, "arguments": arguments}, workspace).observation

    return call


def _workspace(sandbox):
    return Workspace(sandbox, command_timeout=5, run_tests=lambda target: f"ran {target}")


@pytest.fixture
def workspace(native_sandbox):
    return _workspace(native_sandbox)


@pytest.fixture
def call(workspace):
    """Call a default tool in the native sandbox."""
    return _caller("default", workspace)


@pytest.fixture
def call_r2e(workspace):
    return _caller("r2e-gym", workspace)


@pytest.fixture
def call_on_each_backend(sandbox):
    return _caller("default", _workspace(sandbox))

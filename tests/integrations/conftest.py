import pytest

from repairgym.errors import SandboxError
from repairgym.sandbox.backends import get_backend


class WatchedBackend:
    """Real sandboxes, counted. A command that holds `FAIL` meets a failure while `failures` last."""

    def __init__(self):
        self.open, self.failures = set(), 0
        self.failure = SandboxError("The sandbox is gone.")

    def start(self, *args, **kwargs):
        return _WatchedSandbox(self, get_backend("native").start(*args, **kwargs))


class _WatchedSandbox:
    def __init__(self, backend, sandbox):
        self._backend, self._sandbox = backend, sandbox
        backend.open.add(self)

    def __getattr__(self, name):
        return getattr(self._sandbox, name)

    def run(self, command, **options):
        if "FAIL" in command and self._backend.failures:
            self._backend.failures -= 1
            self._sandbox.close()
            raise self._backend.failure
        return self._sandbox.run(command, **options)

    def close(self):
        self._sandbox.close()
        self._backend.open.discard(self)


@pytest.fixture
def watched(toy_image):
    backend = WatchedBackend()
    yield backend
    assert not backend.open, "A sandbox was left open."

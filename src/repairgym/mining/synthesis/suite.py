"""One of a project's tests, and the sandbox that runs them."""

from contextlib import ExitStack

from pydantic import BaseModel

from repairgym.errors import BuildError
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.testing.running import Suite, as_script
from repairgym.harness.testing.services import service_failure, with_services
from repairgym.sandbox.protocol import Backend, Limits, Sandbox


class SurveyedTest(BaseModel):
    id: str
    seconds: float
    """Beyond pytest, those of a whole run, with the compiling of every source."""
    definitions: tuple[tuple[str, str], ...]
    """Each file and qualified name that defines it. A doctest has none, nor has any test beyond pytest."""
    steady: bool = False
    """It passed forwards, backwards and as graded. No other test is ever listed in a task."""


def whole_suite(prepared: PreparedTask) -> Suite:
    return Suite(args=prepared.test_args, set_up=as_script(prepared.rebuild))


def start_sandbox(prepared: PreparedTask, backend: Backend, limits: Limits) -> Sandbox:
    """Starts one with the services running. Raises BuildError if they fail, which is then no bug's doing."""
    with ExitStack() as on_failure:
        sandbox = with_services(backend.start(prepared.image, limits), prepared.locked_recipe)
        on_failure.callback(sandbox.close)
        if failure := service_failure(sandbox):
            raise BuildError(failure.output.strip())
        on_failure.pop_all()
    return sandbox

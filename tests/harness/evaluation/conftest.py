import pytest

from repairgym.harness.grading.grader import Grader


@pytest.fixture
def tasks(toy_task, toy_image):
    return [toy_task.model_copy(update={"instance_id": f"calc-{n}"}) for n in range(8)]


@pytest.fixture
def graded(monkeypatch):
    """The id of each task that the grader is asked about."""
    names, real = [], Grader.grade

    def grade(self, prepared, patch):
        names.append(prepared.task.instance_id)
        return real(self, prepared, patch)

    monkeypatch.setattr(Grader, "grade", grade)
    return names

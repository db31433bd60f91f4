"""A server that goes down for good must not cost each remaining episode its retries."""

import pytest
from agents.scripted_server import DROP, Response, ScriptedServer, call, error

from repairgym import load_run, rollout
from repairgym.errors import SetupError


@pytest.mark.parametrize("outage", [DROP, error(502)], ids=["no answer", "only its gateway"])
def test_a_server_that_stays_down_stops_the_run_and_it_resumes(toy_task, tmp_path, outage):
    answers_left = [2]

    def script(request):
        if not answers_left[0]:
            return outage
        if request.body is None:
            return Response({"data": []})
        answers_left[0] -= 1
        return call("submit")

    settings = {"samples": 5, "workers": 1, "retry_timeout": 0.02, "out": tmp_path}
    with ScriptedServer(script, models=None) as server:
        with pytest.raises(SetupError, match=r"stayed down.*same command again"):
            rollout(toy_task, "openai:scripted", base_url=server.url, **settings)
        assert [each.outcome for each in load_run(tmp_path)] == ["empty_patch"] * 2
        assert len({each.body["seed"] for each in server.requests if each.body}) == 3

        answers_left[0] = 3
        run = rollout(toy_task, "openai:scripted", base_url=server.url, **settings)
    assert [each.outcome for each in run] == ["empty_patch"] * 5

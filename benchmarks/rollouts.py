"""How near concurrent episodes come to the rate that their model server allows."""

import time

import repairgym
from tests.agents.scripted_server import ScriptedServer, call

WORKERS, STEPS, TURN_SECONDS = 64, 10, 1.0


def share_of_ideal(task, backend, rounds):
    """The whole call is timed. The commands change nothing, so there is nothing to grade."""

    def look(request):
        return call("bash", command=f"ls -l sqlparse && head -n {20 + request.turn} sqlparse/sql.py")

    with ScriptedServer(look, delay=TURN_SECONDS, record=False) as server:
        settings = {"base_url": server.url, "backend": backend, "workers": WORKERS}
        repairgym.rollout(task, "openai:scripted", max_steps=1, **settings)  # Pays for the imports.
        started = time.perf_counter()
        run = repairgym.rollout(
            task, "openai:scripted", samples=rounds * WORKERS, max_steps=STEPS, **settings
        )
        seconds = time.perf_counter() - started
    assert all(each.outcome == "empty_patch" and len(each.turns) == STEPS for each in run)
    return {"seconds": seconds, "share_of_ideal": rounds * STEPS * TURN_SECONDS / seconds}


def rollout_rate(task):
    return {
        f"{backend}, {rounds * WORKERS} episodes": share_of_ideal(task, backend, rounds)
        for backend in ("native", "docker")
        for rounds in (1, 3)
    }


MEASURES = (rollout_rate,)

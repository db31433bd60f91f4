"""How near concurrent episodes come to the rate that their model server allows."""

import time

import repairgym
from tests.agents.scripted_server import ScriptedServer, call, chat

WORKERS, STEPS, TURN_SECONDS = 64, 10, 1.0


def share_of_ideal(task, backend, rounds, harness=None):
    """The whole call is timed. The commands change nothing, so there is nothing to grade."""

    def look(request):
        command = f"ls -l sqlparse && head -n {20 + request.turn} sqlparse/sql.py"
        return chat(command) if harness else call("bash", command=command)

    with ScriptedServer(look, delay=TURN_SECONDS, record=False) as server:
        settings = {"base_url": server.url, "backend": backend, "workers": WORKERS, "harness": harness}
        repairgym.rollout(task, "openai:scripted", max_steps=1, **settings)  # Pays for the imports.
        started = time.perf_counter()
        run = repairgym.rollout(
            task, "openai:scripted", samples=rounds * WORKERS, max_steps=STEPS, **settings
        )
        seconds = time.perf_counter() - started
    assert all(each.outcome == "empty_patch" and len(each.turns) == STEPS for each in run)
    return {"seconds": seconds, "share_of_ideal": rounds * STEPS * TURN_SECONDS / seconds}


LIGHT_HARNESS = r"""
port=${ANTHROPIC_BASE_URL##*:} messages='{"role": "user", "content": "Look around."}'
for step in $(seq STEPS); do
  body="{\"messages\": [$messages]}"
  exec 3<>/dev/tcp/127.0.0.1/$port
  printf 'POST /v1/chat/completions HTTP/1.0\r\nx-api-key: %s\r\nContent-Length: %d\r\n\r\n%s' \
    "$OPENAI_API_KEY" ${#body} "$body" >&3
  read -r -d '' answer <&3
  [[ $answer =~ \"content\":\ \"([^\"]*)\" ]] && command=${BASH_REMATCH[1]} || exit 1
  output=$(eval "$command")
  messages+=", {\"role\": \"assistant\", \"content\": \"$command\"}"
  messages+=", {\"role\": \"user\", \"content\": \"${output//[^[:alnum:]]/ }\"}"
done""".replace("STEPS", str(STEPS))
"""A whole agent in bash. It runs the same commands, and sends its history with each call."""


def rollout_rate(task):
    return {
        f"{backend}, {rounds * WORKERS} episodes": share_of_ideal(task, backend, rounds)
        for backend in ("native", "docker")
        for rounds in (1, 3)
    }


def harness_rate(task):
    harness = {"command": LIGHT_HARNESS}
    return {f"{x}, {WORKERS} episodes": share_of_ideal(task, x, 1, harness) for x in ("native", "docker")}


MEASURES = (rollout_rate, harness_rate)

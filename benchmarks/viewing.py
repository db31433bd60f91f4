"""Writing and opening the page of a large run."""

import json
import random
import sysconfig
import tempfile
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

import repairgym
from repairgym.datasets.runs import EPISODES, save_config
from repairgym.trajectory import Trajectory, Turn

_TURNS = 30
_OBSERVATION_CHARS = 1550
_OFFLINE = ["--disable-background-networking", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]


def write_run(folder, episodes):
    """Made-up episodes of about 60 kB. Their text is the standard library's, to compress as code does."""
    source = "".join(x.read_text("utf-8") for x in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    chance = random.Random(0)

    def text(length):
        start = chance.randrange(len(source) - length)
        return source[start : start + length]

    save_config(folder, "rollout", {"policy": "made-up", "samples": 4}, has_results=False, may_change=())
    with open(folder / EPISODES, "w", encoding="utf-8") as file:
        for number in range(episodes):
            messages, turns = [{"role": "user", "content": text(2000)}], []
            for _ in range(_TURNS):
                call = {"name": "bash", "arguments": {"command": text(40)}}
                messages.append(
                    {"role": "assistant", "content": f"<tool_call>{json.dumps(call)}</tool_call>"}
                )
                messages.append({"role": "user", "content": text(_OBSERVATION_CHARS)})
                turns.append(Turn(calls=[call], prompt_tokens=9000, sampled_tokens=chance.randrange(300)))
            resolved = chance.random() < 0.4
            episode = Trajectory(
                instance_id=f"task-{number // 4}",
                repo=f"repo-{number // 4 % 12}",
                sample=number % 4,
                policy="made-up",
                outcome="resolved" if resolved else "unresolved",
                reward=0.9 * resolved + chance.random() / 10,
                stop_reason="submit",
                timings={"policy": chance.uniform(20, 200), "env": chance.uniform(1, 30)},
                messages=messages,
                turns=turns,
            )
            file.write(episode.model_dump_json() + "\n")


def _until_painted(action, page, selector):
    started = time.perf_counter()
    action()
    page.wait_for_selector(selector, timeout=120_000)
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    return time.perf_counter() - started


def _visit(browser, address):
    with browser.new_context() as context:
        page = context.new_page()
        summary = _until_painted(lambda: page.goto(address, wait_until="commit"), page, ".tile")
        return {
            "summary_s": summary,
            "open_s": summary + _until_painted(page.wait_for_load_state, page, ".tile"),
            "list_s": _until_painted(lambda: page.goto(f"{address}#view=episodes"), page, "tbody tr"),
            "episode_s": _until_painted(lambda: page.keyboard.type("j\n"), page, ".turn"),
            "search_s": _until_painted(
                lambda: page.goto(f"{address}#view=episodes&text=1&q=zipimport"), page, ".table > *"
            ),
        }


def view_large_run(task, episodes=1000, visits=5):
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        write_run(Path(name), episodes)
        started = time.perf_counter()
        report = repairgym.view(name)
        figures = {
            "episodes": episodes,
            "write_s": time.perf_counter() - started,
            "run_mb": Path(name, EPISODES).stat().st_size / 1e6,
            "page_mb": report.stat().st_size / 1e6,
        }
        with playwright.chromium.launch(executable_path="/usr/bin/chromium", args=_OFFLINE) as browser:
            times = [_visit(browser, report.as_uri()) for _ in range(visits)]
    return figures | {key: median(each[key] for each in times) for key in times[0]}


MEASURES = (view_large_run,)

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import repairgym
from repairgym.datasets.runs import EPISODES, TASKS, save_config
from repairgym.datasets.tasks import write_tasks
from repairgym.trajectory import Trajectory

OFFLINE = ["--disable-background-networking", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture
def write_run(tmp_path):
    """Takes the fields of each episode that matter to the test."""

    def write(episodes, tasks=(), name="run", **config):
        folder = tmp_path / name
        config = {"policy": "scripted", "tasks": {task.instance_id: "0" for task in tasks}, **config}
        save_config(folder, "rollout", config, has_results=False, may_change=())
        write_tasks(tasks, folder / TASKS)
        usual = {"instance_id": "a", "policy": "scripted", "outcome": "unresolved", "reward": 0.0}
        lines = [json.dumps(Trajectory(**usual | fields).model_dump()) + "\n" for fields in episodes]
        (folder / EPISODES).write_text("".join(lines))
        return folder

    return write


@pytest.fixture
def write_training(tmp_path):
    def write(rows, tail=""):
        folder = tmp_path / "training"
        save_config(folder, "train", {"model": "tiny"}, has_results=False, may_change=())
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + tail)
        return folder

    return write


# Not for the session: while Playwright is open, this thread cannot run another event loop.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "These tests need Chromium: apt-get install chromium"
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=chromium, args=OFFLINE) as started,
    ):
        yield started


@pytest.fixture
def show(browser):
    """Opens a folder's page. The test fails if the page reports an error or asks for anything but itself."""
    problems = []
    with browser.new_context(offline=True) as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on(
            "request",
            lambda request: (
                re.search(r"(report|against-\w+)\.html", request.url) or problems.append(request.url)
            ),
        )

        def open_page(folder, fragment="", before="", **options):
            page.add_init_script(before or ";")
            page.goto(repairgym.view(folder, **options).as_uri() + fragment)
            page.wait_for_selector(".brand")
            return page

        yield open_page
    assert problems == []

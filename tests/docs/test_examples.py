"""Each page's examples run as they are printed, in order, in a new folder."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from agents.scripted_server import ScriptedServer, call

import repairgym

from docs.manual import PAGES, blocks
from projects import PROGRAM


def repair_the_toy(request):
    """Fixes the toy task with every other seed, whichever way tools are offered."""
    operator = "+*"[request.body.get("seed", 0) % 2]
    moves = [("bash", {"command": f"sed -i 's/a - b/a {operator} b/' calc/__init__.py"}), ("submit", {})]
    name, arguments = moves[min(request.turn, 1)]
    if request.body.get("tools"):
        return call(name, **arguments)
    return json.dumps({"name": name, "arguments": arguments})


@pytest.fixture(scope="module")
def server():
    with ScriptedServer(repair_the_toy, models=[{"id": "tiny"}], record=False) as server:
        yield server


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory, toy_task, server):
    """What the pages take a reader to have."""
    from agents.tiny_model import save_tiny_model

    folder = tmp_path_factory.mktemp("reader")
    prediction = {"instance_id": toy_task.instance_id, "model_name_or_path": "mine"}
    (folder / "predictions.jsonl").write_text(json.dumps(prediction | {"model_patch": toy_task.patch}) + "\n")
    repairgym.convert_tasks([toy_task], format="repairgym", out=folder / "tasks.jsonl")
    settings = {"base_url": server.url, "tool_calls": "text", "samples": 4}
    repairgym.rollout([toy_task], "openai:tiny", out=folder / "runs/first", **settings)
    save_tiny_model(folder / "tiny")
    return folder


def copy_unless_made(files, page, folder):
    shutil.copytree(files, folder)
    made = "\n".join(block.text for block in blocks(page) if block.runs)
    for name in ("tasks.jsonl", "predictions.jsonl", "runs/first"):
        if re.search(rf"""(--out |out=["']){re.escape(name)}(?![\w/-])""", made):
            (shutil.rmtree if (folder / name).is_dir() else os.remove)(folder / name)


def run_python(block, code, names, capsys):
    exec(compile(code, block.place, "exec"), names)
    printed = capsys.readouterr().out
    for expected in re.findall(r"^\s*print\(.*\)  # (.+)$", code, re.M):
        assert expected in printed, block.place


def run_shell(block, code):
    env = os.environ | {"PATH": f"{PROGRAM.parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-euc", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{block.place}\n{done.stdout}{done.stderr}"
    assert "Traceback" not in done.stderr, f"{block.place}\n{done.stderr}"


@pytest.mark.parametrize("page", [x for x in PAGES if any(block.runs for block in blocks(x))])
def test_examples_run(page, readers_files, toy_task, server, tmp_path, monkeypatch, capsys):
    copy_unless_made(readers_files, page, folder := tmp_path / "work")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [str(folder), *sys.path])
    values = {"MODEL": "tiny", "URL": server.url, "REPO": toy_task.source}
    names = {"__name__": "example"}
    for block in blocks(page):
        code = re.sub(r"\b(MODEL|URL|REPO)\b", lambda found: values[found[0]], block.text)
        if block.file_name:
            (folder / block.file_name).write_text(code)
            monkeypatch.delitem(sys.modules, block.file_name.removesuffix(".py"), raising=False)
        elif block.runs and block.language == "python":
            run_python(block, code, names, capsys)
        elif block.runs:
            run_shell(block, code)

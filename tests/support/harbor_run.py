"""Installs the real Harbor beside this checkout, and runs its jobs. It needs a later Python than ours may be."""

import json
import os
import subprocess
import sys
from pathlib import Path

from repairgym.files import content_key
from repairgym.store.disk import locked
from repairgym.store.home import home_folder
from repairgym.store.programs import fetch_program
from scripts.install import uv_environment

ROOT = Path(__file__).parents[2]
VERSION = "0.26.0"
OURS = "repairgym.integrations.harbor:RepairGymEnvironment"


def install():
    """Give the `harbor` command that REPAIRGYM_TEST_HARBOR names, or else one that is kept in the store."""
    if given := os.environ.get("REPAIRGYM_TEST_HARBOR"):
        return Path(given)
    folder, uv = home_folder() / f"harbor-{VERSION}", Path(sys.executable).with_name("uv")
    with locked(home_folder() / "harbor.lock"):
        if not (mark := folder / content_key((ROOT / "pyproject.toml").read_text())).exists():
            python, env = fetch_program("python", "python=3.12", "python"), uv_environment(sys.executable)
            subprocess.run(
                [uv, "venv", "-q", "--allow-existing", "--python", python, folder], env=env, check=True
            )
            wanted = [f"harbor=={VERSION}", "-r", ROOT / "pyproject.toml"]
            subprocess.run([uv, "pip", "install", "-q", "--python", folder, *wanted], env=env, check=True)
            mark.touch()
    return folder / "bin/harbor"


def with_compose(folder):
    """Give the variables with which `docker` finds conda-forge's Compose, whatever the machine has."""
    (plugins := folder / "cli-plugins").mkdir(parents=True)
    (plugins / "docker-compose").symlink_to(
        fetch_program("docker-compose", "docker-compose=2", "docker-compose")
    )
    return {"DOCKER_CONFIG": str(folder)}


def start(harbor, folder, tasks, agents, environment, **settings):
    """Start `harbor run` on every pair of a task and an agent. Nothing is reported to Harbor's makers."""
    folder.mkdir(parents=True)
    tasks = [{"path": str(path)} for path in tasks]
    job = {"job_name": "job", "tasks": tasks, "agents": agents, "environment": environment, **settings}
    (folder / "config.json").write_text(json.dumps(job | {"jobs_dir": str(folder)}))
    env = {
        "HARBOR_TELEMETRY": "off",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "PYTHONPATH": f"{ROOT / 'src'}:{ROOT / 'tests/integrations'}",
    }
    with (folder / "log").open("w") as log:
        command = [harbor, "run", "--quiet", "--yes", "--config", folder / "config.json"]
        return subprocess.Popen(command, cwd=folder, env=os.environ | env, stdout=log, stderr=log)


def run(harbor, folder, *arguments, **settings):
    """Give the results of a job's trials."""
    assert start(harbor, folder, *arguments, **settings).wait() == 0, (folder / "log").read_text()
    return results(folder)


def results(folder):
    return [json.loads(file.read_text()) for file in folder.glob("job/*/result.json")]


def outcome(result):
    """Give a trial's error, or else its reward."""
    if error := result["exception_info"]:
        return f"{error['exception_type']}: {error['exception_message']}"
    return result["verifier_result"]["rewards"]["reward"]

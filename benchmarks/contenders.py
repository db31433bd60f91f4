"""repairgym and the usual way, behind the same few verbs."""

import contextlib
import shlex
import tempfile
import uuid
from unittest import mock

import docker
import gymnasium as gym

import repairgym


class Ours:
    """Only the public interface."""

    def __init__(self, task, backend):
        self.task, self.backend = task, backend
        settings = {"tasks": task, "backend": backend, "max_steps": 10**6, "cache": False}
        self.env = gym.make("repairgym/Repair-v0", **settings)
        self.for_training = gym.make("repairgym/Repair-v0", fail_fast=True, **settings)

    def reset(self):
        self.env.reset()

    def step(self, name, arguments):
        observation, reward, *_ = self.env.step({"name": name, "arguments": arguments})
        assert not observation.startswith("Error"), observation
        assert name != "submit" or reward == 1.0
        return observation

    def fork(self, command):
        with contextlib.closing(self.env.unwrapped.fork()) as twin:
            return twin.step({"name": "bash", "arguments": {"command": command}})[0]

    def grade(self, patch, passes=True):
        assert repairgym.grade(self.task, patch, backend=self.backend, cache=False).resolved == passes

    def reward(self, patch, passes):
        """Grade as training does. Only an episode can, so its reset and one step are paid for too."""
        self.for_training.reset()
        command = f"git apply <<'END_OF_PATCH'\n{patch}END_OF_PATCH"
        self.for_training.step({"name": "bash", "arguments": {"command": command}})
        info = self.for_training.step({"name": "submit", "arguments": {}})[-1]
        assert info["outcome"] == ("resolved" if passes else "unresolved")

    def close(self):
        self.env.close()
        self.for_training.close()


class Usual:
    """A container an episode, one SDK `exec` a step, `commit` to fork, and the swebench package to grade."""

    def __init__(self, task, *, stop_wait=False):
        self.task, self.stop_wait = task, stop_wait
        self.client = docker.from_env(timeout=600)
        self.container, self.commits = None, []

    def _start(self, image):
        return self.client.containers.run(image, ["sleep", "infinity"], detach=True, network_mode="none")

    def reset(self):
        if self.container:
            self.container.remove(force=True)
        self.container = self._start(self.task.image)

    def step(self, name, arguments):
        if name == "submit":
            return self.grade(self.step("bash", {"command": "git add -A && git diff --cached"}))
        return self.container.exec_run(["bash", "-c", _as_command(name, **arguments)]).output.decode()

    def fork(self, command):
        self.commits.append(self.container.commit())
        twin = self._start(self.commits[-1])
        output = twin.exec_run(["bash", "-c", command]).output.decode()
        twin.remove(force=True)
        return output

    def grade(self, patch, passes=True):
        from swebench.harness import run_evaluation
        from swebench.harness.utils import make_test_spec

        def remove_at_once(client, container, logger):
            container.remove(force=True)

        cleanup = run_evaluation.cleanup_container if self.stop_wait else remove_at_once
        name = self.task.instance_id
        prediction = {"instance_id": name, "model_name_or_path": "bench", "model_patch": patch}
        with (
            tempfile.TemporaryDirectory() as logs,
            contextlib.chdir(logs),
            mock.patch.object(run_evaluation, "cleanup_container", cleanup),
        ):
            spec = make_test_spec(_swebench_row(self.task))
            _, report = run_evaluation.run_instance(spec, prediction, self.client, uuid.uuid4().hex, 600)
        assert report[name]["resolved"] == passes

    reward = grade

    def close(self):
        if self.container:
            self.container.remove(force=True)
        for image in self.commits:
            image.remove()
        self.container, self.commits = None, []


def _as_command(name, command="", path="", content="", old="", new="", target=""):
    """The cheapest shell command for each tool. The edit is only right for the one-line edits used here."""
    return {
        "bash": command,
        "read": f"cat {path}",
        "write": f"mkdir -p $(dirname {path}) && printf %s {shlex.quote(content)} > {path}",
        "edit": f"sed -i 's/^{old.strip()}$/{new.strip()}/' {path}",
        "run_tests": f"PYTHONDONTWRITEBYTECODE= python -m pytest -q {target}",
    }[name]


def _swebench_row(task):
    """With the shortest script that works: published ones also activate conda and install again."""
    files = dict.fromkeys(name.partition("::")[0] for name in task.fail_to_pass + task.pass_to_pass)
    script = f"""#!/bin/bash
set -uxo pipefail
cd /testbed
git apply - <<'END_OF_PATCH'
{task.test_patch}END_OF_PATCH
: '>>>>> Start Test Output'
pytest -rA {" ".join(files)}
: '>>>>> End Test Output'
"""
    # Its parser cuts ids at the first space.
    lists = {key: [x.split()[0] for x in task.model_dump()[key]] for key in ("FAIL_TO_PASS", "PASS_TO_PASS")}
    grading = {"eval_script": script, "log_parser": "parse_log_pytest", "eval_type": "pass_and_fail"}
    return task.model_dump() | lists | grading | {"version": ""}

"""One `repairgym rollout` command, run again until it succeeds, and all that it claimed on the way."""

import hashlib
import json
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from benchmarks.soak.plans import MAX_STEPS

_PROGRAM = Path(sys.executable).with_name("repairgym")
_REPORT = re.compile(r"\] \S+?(?:, sample (\d+))?: (\w+), ")
_SILENCE_TIMEOUT = 600
_MOST_FRUITLESS_STARTS = 5


def row_digest(line):
    return hashlib.sha256(line).digest()


class Runner:
    def __init__(self, site, folder, task, samples, options, limits):
        """`folder` takes the inputs and the log, and is never on the disk that fills."""
        self.instance_id, self.samples = task.instance_id, samples
        self.run = site.outside / "runs" / task.instance_id
        self.log = folder / f"{task.instance_id}.log"
        self.reported = {}
        """The outcome that the command printed for each sample, errors aside."""
        self.errors_reported = 0
        self.seen = {}
        """A digest of each sample's first row with a verdict, as it was when the command ended."""
        self.stops, self.faults = Counter(), []
        self.pids = []
        self.is_over = False

        tasks, config = folder / f"{task.instance_id}.jsonl", folder / f"{task.instance_id}.toml"
        tasks.write_text(task.model_dump_json())
        config.write_text(f"max_steps = {MAX_STEPS}\nmax_idle_replies = {MAX_STEPS}\n[limits]\n{limits}\n")
        self._command = [
            *site.prefix,
            _PROGRAM,
            "rollout",
            tasks,
            "--policy",
            "python:benchmarks.soak.plans:act",
        ]
        self._command += ["--samples", str(samples), "--config", config, *options]
        self._command += ["--out", site.path / "runs" / task.instance_id]
        self._env, self._process, self._signal = site.env, None, None
        self._log_read = self._rows_read = self._fruitless = self._reported_before = 0

    @property
    def pid(self):
        """Of a command that is running and has not been told to stop."""
        return self._process.pid if self._process and not self._signal else None

    def advance(self, may_start=True):
        """Note what has happened, and run the command again if it has ended short of success."""
        if self._process:
            status = self._process.poll()
            self._read_log()
            if status is not None:
                self._ended(status)
            elif time.monotonic() - self._heard > _SILENCE_TIMEOUT:
                self.faults.append(f"{self.instance_id}: silent for {_SILENCE_TIMEOUT} s")
                self.close()
        elif may_start and not self.is_over:
            with self.log.open("ab") as log:
                self._process = subprocess.Popen(
                    self._command,
                    env=self._env,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=log,
                    start_new_session=True,
                )
            self.pids.append(self._process.pid)
            self._heard, self._signal = time.monotonic(), None

    @property
    def is_playing(self):
        """The command that now runs has reported an episode, so it is past its start."""
        return bool(self.pid) and len(self.reported) > self._reported_before

    def stop(self, number):
        self._signal = number
        self._process.send_signal(number)

    def close(self):
        self.is_over = True
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _ended(self, status):
        self._process = None
        self._read_rows()
        if self._signal and status == (-signal.SIGKILL if self._signal == signal.SIGKILL else 130):
            self.stops[f"runner {self._signal.name}"] += 1
        elif status not in (0, 1):
            self.faults.append(f"{self.instance_id}: exit status {status}")
        self._fruitless = 0 if len(self.reported) > self._reported_before else self._fruitless + 1
        self._reported_before = len(self.reported)
        self.is_over = status == 0 or self._fruitless >= _MOST_FRUITLESS_STARTS

    def _read_log(self):
        with self.log.open("rb") as log:
            log.seek(self._log_read)
            text = log.read()
        text = text[: text.rfind(b"\n") + 1]
        self._log_read += len(text)
        for line in text.decode(errors="replace").splitlines():
            self._heard = time.monotonic()
            if not (found := _REPORT.search(line)):
                if "Traceback" in line:
                    self.faults.append(f"{self.instance_id}: a traceback in its log")
            elif found[2] == "error":
                self.errors_reported += 1
            elif (sample := int(found[1] or 0)) in self.reported:
                self.faults.append(f"{self.instance_id}: sample {sample} was reported twice")
            else:
                self.reported[sample] = found[2]

    def _read_rows(self):
        with suppress(FileNotFoundError), (self.run / "episodes.jsonl").open("rb") as rows:
            rows.seek(self._rows_read)
            for line in rows:
                if line.endswith(b"\n") and (row := json.loads(line))["outcome"] != "error":
                    self.seen.setdefault(row["sample"], row_digest(line))
                    self._rows_read = rows.tell()

"""Agents for Harbor's own interpreter to load. They use an environment as Harbor's agents and verifiers do."""

import asyncio
import os
import tempfile
from pathlib import Path

from harbor.agents.nop import NopAgent


async def error_of(call):
    try:
        await call
    except Exception as error:  # noqa: BLE001
        return f"{type(error).__name__}: {error}"


class Probe(NopAgent):
    """Fails its trial unless the environment keeps Harbor's contract. It fits the task `probed`."""

    @staticmethod
    def name():
        return "probe"

    async def status(self, environment):
        return (await environment.exec("curl -so /dev/null -w '%{http_code}' $SERVER/models")).stdout

    async def setup(self, environment):
        assert await self.status(environment) == "200"

    async def run(self, instruction, environment, context):
        assert await self.status(environment) == "403"
        done = await environment.exec(
            'pwd; echo "$A $B $C $HOME"; cat /started >&2; exit 3', env={"C": "call"}
        )
        assert (done.stdout, done.stderr, done.return_code) == ("/app\nimage task call /root\n", "task\n", 3)
        assert (await environment.exec("echo $PWD $HOME", cwd="/etc", user="nobody")).stdout == "/etc /\n"
        assert "timed out after 1 seconds" in await error_of(environment.exec("sleep 1000", timeout_sec=1))
        with tempfile.TemporaryDirectory() as folder:
            await self.transfer(environment, Path(folder))
        await environment.exec("echo 1 > /app/answer")

    async def transfer(self, environment, folder):
        (given := folder / "given").joinpath("empty").mkdir(parents=True)
        (script := given / "it's ü.sh").write_bytes(b"#!/bin/sh\necho ran\nexit\n\xff\0")
        script.chmod(0o755)
        (given / "link").symlink_to(script.name)
        await environment.upload_file(script, "/new/a b")
        await environment.upload_file(script, "/new")
        await environment.upload_dir(given, "/new")
        done = await environment.exec("'/new/a b'; /new/link; mkfifo /new/pipe; ln -s /etc/passwd /new/out")
        assert done.stdout == "ran\nran\n"
        await environment.download_dir("/new", back := folder / "back")
        assert sorted(os.listdir(back)) == ["a b", "empty", script.name, "link"]
        await environment.download_file("/new/link", copy := folder / "deep/copy")
        assert copy.read_bytes() == (back / "link").read_bytes() == script.read_bytes()
        for call in (environment.download_file("/new/pipe", copy), environment.download_dir("/absent", back)):
            assert "no such file" in (await error_of(call)).lower()
        assert copy.read_bytes() == script.read_bytes()


class Sleeper(NopAgent):
    """Solves the task, says so on the host, and then never ends."""

    @staticmethod
    def name():
        return "sleeper"

    async def run(self, instruction, environment, context):
        await environment.exec("sed -i 's/a - b/a + b/' calc/__init__.py; echo Solved. > /logs/agent/note")
        sleeping = asyncio.ensure_future(environment.exec("sleep 31415"))
        (self.logs_dir / "asleep").touch()
        await sleeping

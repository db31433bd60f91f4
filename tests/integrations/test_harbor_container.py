"""The sandbox as Harbor uses it, without Harbor. Every request is aimed at a server of the test's own."""

import asyncio
import io
import logging
import random
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from agents.scripted_server import ScriptedServer

from repairgym.errors import SandboxError
from repairgym.harness.prepare import prepare
from repairgym.images.dockerfile import build_environment
from repairgym.integrations.harbor import container as module
from repairgym.integrations.harbor.container import AsyncContainer
from repairgym.sandbox.protocol import Limits

HOST = "host.docker.internal"
FETCH = """python -c 'import sys, urllib.request as r
try: print(r.urlopen(sys.argv[1]).status)
except r.HTTPError as error: print(error.code)'"""


@pytest.fixture
def in_container(toy_image):
    """Runs a test's coroutine with a started container, and a shorthand for its `exec`."""

    @asynccontextmanager
    async def started(backend, hosts, limits):
        container = AsyncContainer(backend, logging.getLogger(__name__))
        try:
            await container.start(lambda x: x.start(toy_image, Limits(**limits), network=bool(hosts)), hosts)
            yield container
        finally:
            await container.close()

    def run(test, backend="native", hosts=(), **limits):
        async def main():
            async with asyncio.timeout(200), started(backend, hosts, limits) as container:
                await test(container, lambda command, cwd="/", **env: container.exec(command, cwd, env))

        asyncio.run(main())

    return run


def test_a_command_has_its_folder_variables_status_and_two_streams(in_container, backend):
    async def test(container, run):
        command = 'pwd; echo "$A$__command"; echo one >&2; echo two > /dev/stderr; cat; exit 7'
        assert await run(command, "/tmp", A="'ü $x\n") == (7, "/tmp\n'ü $x\n\n", "one\ntwo\n")
        assert await run("echo $PATH $job $seconds", PATH="/none", job="a", seconds="b") == (
            0,
            "/none a b\n",
            "",
        )
        assert await run("printf 'a\\377'; kill -INT $$") == (130, "a\ufffd", "")
        assert (await run("kill -KILL 0")).exit_code == 137
        assert await run("pkill -f 'statu[s]'; echo on$__x") == (0, "on\n", "")
        await run("echo 'set -eu; printf start' > /tmp/rc")
        assert await run("exit 2", BASH_ENV="/tmp/rc") == (2, "start", "")
        absent = await run("echo ran", "/absent")
        assert (absent.exit_code, absent.stdout, "/absent" in absent.stderr) == (1, "", True)
        assert (await run("seq 300000")).stdout.split() == [str(x + 1) for x in range(300_000)]
        assert (await run("ls /.repairgym/run/*.alive | wc -l")).stdout == "1\n"

    in_container(test, backend)


def test_a_command_runs_as_its_user(toy_task, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {prepare(toy_task).image.tag}")

    async def test():
        container = AsyncContainer("docker", logging.getLogger(__name__))
        try:
            await container.start(lambda x: x.start(build_environment(tmp_path, x).image, Limits()))
            await container.exec("echo secret > /secret; chmod 600 /secret", "/", {})
            command = "cat /secret 2> /dev/null; echo $(id -u):$(id -G) > /dev/stdout"
            return [
                (await container.exec(command, "/", {}, x)).stdout for x in ("nobody", "77", "77:5", "typo")
            ]
        finally:
            await container.close()

    assert asyncio.run(test()) == ["65534:65534\n", "77:0\n", "77:5\n", ""]


def test_commands_run_at_once_and_background_jobs_live_on(in_container):
    async def test(container, run):
        assert await run("mkfifo a b; (echo early; cat a; echo late; echo alive > b) & sleep 0.1") == (
            0,
            "early\n",
            "",
        )
        reader = asyncio.create_task(run("cat b"))
        await asyncio.sleep(0.1)
        await run("echo go > a")
        assert (await reader).stdout == "alive\n"
        results = await asyncio.gather(*(run(f"echo {x}; exit {x}") for x in range(20)))
        assert results == [(x, f"{x}\n", "") for x in range(20)]

    in_container(test)


def test_cancelling_ends_that_command_alone(in_container):
    async def test(container, run):
        await run("mkfifo begun; sleep 1001 &> /dev/null &")
        slow = asyncio.create_task(run("sleep 1002 & echo > begun; sleep 1003"))
        await run("cat begun")
        slow.cancel()
        with pytest.raises(asyncio.CancelledError):
            await slow
        left = await run("while pgrep -f '^sleep 100[23]'; do :; done > /dev/null; pgrep -c '^sleep$'")
        assert left.stdout == "1\n"

    in_container(test)


def test_closing_ends_a_command_and_a_build_that_are_under_way(in_container, toy_image, watched):
    async def command(container, run):
        await run("mkfifo begun")
        slow = asyncio.create_task(run("echo > begun; sleep 1000"))
        await run("cat begun")
        await container.close()
        with pytest.raises(SandboxError):
            await slow
        assert container.failure is None

    async def build(container, run):
        slow = asyncio.create_task(
            container.start(lambda x: x.start(toy_image, Limits()).run("sleep 1000", timeout=1000))
        )
        while len(watched.open) < 2:
            await asyncio.sleep(0.01)
        await container.close()
        with pytest.raises(Exception, match=r"stopped|sandbox"):
            await slow

    in_container(command, watched)
    in_container(build, watched)


def test_a_lost_sandbox_is_remembered(in_container, watched):
    async def test(container, run):
        watched.failures = 1
        with pytest.raises(SandboxError):
            await container.receive("echo FAIL", io.BytesIO())
        assert container.failure is watched.failure

    in_container(test, watched)


@pytest.mark.parametrize(
    ("limit", "command"),
    [
        ("memory", "python -c 'import time; x = b\"x\" * (200 << 20); time.sleep(100)'"),
        ("disk", "for x in 1 2 3; do head -c 15M /dev/zero > /tmp/$x; done; sleep 100"),
    ],
)
def test_a_limit_ends_the_command_by_name_and_the_next_one_runs(in_container, limit, command):
    async def test(container, run):
        stopped = await run(command)
        assert (stopped.exit_code, f"its {limit} limit" in stopped.stderr) == (137, True)
        assert await run("rm -f /tmp/[123]; echo on; exit 3") == (3, "on\n", "")

    in_container(test, memory_mb=128, disk_mb=20)


@pytest.mark.parametrize("size", [0, 1000, 30_500])
def test_bytes_cross_in_parts(in_container, monkeypatch, size):
    monkeypatch.setattr(module, "_PART_BYTES", 1000)
    data = random.Random(size).randbytes(size)

    async def test(container, run):
        await container.send(io.BytesIO(data), "cat > /tmp/data")
        await container.receive("cat /tmp/data", back := io.BytesIO())
        assert back.getvalue() == data
        with pytest.raises(OSError, match="No such file"):
            await container.receive("cat /absent", back)
        with pytest.raises(OSError, match="Is a directory"):
            await container.send(io.BytesIO(data), "cat > /tmp")

    in_container(test)


def test_the_policy_narrows_the_grant_and_never_widens_it(in_container):
    with ScriptedServer(None) as granted, ScriptedServer(None) as other:
        url, closed = (x.url.replace("127.0.0.1", HOST) + "/models" for x in (granted, other))
        port = int(granted.url.split(":")[2].removesuffix("/v1"))

        async def test(container, run):
            async def status(url):
                return int((await run(f"{FETCH} {url}")).stdout)

            for only, expected in [
                (None, 200),
                ((), 403),
                (("*.docker.internal",), 200),
                (("docker.internal",), 403),
            ]:
                await container.narrow(only)
                assert await status(url) == expected
            await container.narrow((HOST,))
            assert await status(closed) == 403

            # A background job's traffic is carried between calls, until the policy changes.
            before = granted.connections
            hold = f"exec 3<> /dev/tcp/127.0.0.1/${{http_proxy##*:}}; printf 'CONNECT {HOST}:{port} HTTP/1.1\\r\\n\\r\\n' >&3; cat <&3"
            await run(f"mkfifo ended; (sleep 0.3; {hold}; echo > ended) &> /dev/null &")
            while granted.connections == before:
                await asyncio.sleep(0.01)
            await container.narrow(())
            await run("cat ended")

        in_container(test, hosts=[(HOST, port)])
        assert other.connections == 0


def test_only_the_class_needs_harbor_and_it_says_so():
    code = """import sys
sys.modules["harbor"] = None
import repairgym.integrations.convert, repairgym.integrations.harbor as ours
ours.RepairGymEnvironment"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "SetupError: RepairGymEnvironment needs Harbor" in said.splitlines()[-1]

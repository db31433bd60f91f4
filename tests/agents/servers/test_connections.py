import asyncio
import base64
import gc

import pytest
from agents.scripted_server import ScriptedServer

from repairgym.agents.model_server import Address, Connections
from repairgym.errors import SetupError

REMOTE = "http://model.invalid/v1"
"""Only ever named to a proxy of the test's own."""


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def post(url, times=1, key_variable="OPENAI_API_KEY"):
    """Leaves the connections to the end of their event loop."""
    connections = Connections(Address(url, key_variable, {}), timeout=60)

    async def main():
        for _ in range(times):
            await connections.send("chat/completions", {"messages": []})

    asyncio.run(main())


def test_a_remote_server_is_reached_through_the_proxy(monkeypatch):
    with ScriptedServer(lambda request: "Hello.") as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.removesuffix("/v1").replace("http://", "me:hunter22@"))
        assert "hunter22" in Address(REMOTE, "OPENAI_API_KEY", {}).secrets
        post(REMOTE)
    [request] = proxy.requests
    assert request.path == f"{REMOTE}/chat/completions"
    assert request.headers["proxy-authorization"] == f"Basic {base64.b64encode(b'me:hunter22').decode()}"


def test_this_machine_and_no_proxy_go_direct(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "socks5://127.0.0.1:1")
    with pytest.raises(SetupError, match=r"not an HTTP proxy.*NO_PROXY"):
        Address(REMOTE, "OPENAI_API_KEY", {})
    assert Address("http://localhost:8000", "OPENAI_API_KEY", {}).proxy is None
    monkeypatch.setenv("NO_PROXY", "model.invalid")
    assert Address(REMOTE, "OPENAI_API_KEY", {}).proxy is None


def test_only_openai_is_told_the_project(monkeypatch):
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj_1")
    with ScriptedServer(lambda request: "Hello.") as server:
        post(server.url)
        post(server.url, key_variable="VLLM_API_KEY")
    assert [request.headers.get("openai-project") for request in server.requests] == ["proj_1", None]
    assert not any("authorization" in request.headers for request in server.requests)


def test_a_connection_is_reused_and_ends_with_its_loop(caplog):
    with ScriptedServer(lambda request: open_ones.append(server.connections) or "Hello.") as server:
        open_ones = []
        post(server.url, times=3)
        gc.collect()
    assert open_ones == [1, 1, 1]
    assert "Unclosed" not in caplog.text

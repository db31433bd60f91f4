"""A hostile image controls the guest, so no reply may crash the process that plays other episodes."""

import socket
from types import SimpleNamespace

import pytest

from repairgym.errors import SandboxError
from repairgym.sandbox.client import GuestSandbox, GuestSettings
from repairgym.sandbox.guest import wire
from repairgym.sandbox.protocol import Limits


@pytest.mark.parametrize(
    "reply",
    [[], [b"ok"], [b"error"], [b"error", b"x", b""], [b"ok", b"0", b"no limit", b"", b"0", b""], [b"entry"]],
)
def test_a_malformed_reply_costs_only_the_sandbox(reply):
    ours, theirs = socket.socketpair()
    channel = SimpleNamespace(
        socket=ours,
        settings=GuestSettings(),
        output=lambda: socket.SocketIO(ours, "rb"),
        out_of_memory=bool,
        post_mortem=lambda: (None, ""),
        close=ours.close,
    )
    with theirs:
        theirs.sendall(wire.encode([b"ok", b""]) + wire.encode(reply))
        sandbox = GuestSandbox(channel, SimpleNamespace(layers=(), env=()), Limits())
        with pytest.raises(SandboxError, match="was lost"):
            sandbox.run("true", timeout=60)
    assert ours.fileno() == -1

"""Carries the relay's connections over the one channel. The host runs `Streams` too, on its ends of them.

While a command has connections open, the two sides take turns: each sends a report and takes the other's.
A report has three fields for each open connection: its number, whether it has a backlog, and new bytes.
A connection that a report lacks has closed. With none open, they still take a turn each second.
"""

import posix
import sys
import time

from . import files, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from socket import socket

MOST_STREAMS = 200
CHUNK = 1 << 18
STOP = [b"stop"]
"""In place of a report, the host may send this to end the command."""
_LONGEST_SILENCE = 1.0


class _Stream:
    def __init__(self, end: "socket") -> None:
        end.setblocking(False)
        self.end, self.backlog = end, b""
        self.is_paused = self.is_closing = False

    def flush(self) -> None:
        try:
            while self.backlog:
                self.backlog = self.backlog[self.end.send(self.backlog) :]
        except BlockingIOError:
            pass
        except OSError:  # The reader has left, as the next read will show.
            self.backlog = b""

    def receive(self) -> bytes | None:
        """Return the bytes that have come, or None at the end."""
        try:
            return b"" if self.is_paused else self.end.recv(CHUNK) or None
        except BlockingIOError:
            return b""
        except OSError:
            return None


class Streams:
    """One side's ends of the open connections. No call blocks, so a slow one holds up no other."""

    def __init__(self) -> None:
        self.open: dict[int, _Stream] = {}

    def add(self, number: int, end: "socket") -> None:
        self.open[number] = _Stream(end)

    def awaited(self) -> "list[socket]":
        return [x.end for x in self.open.values() if not (x.is_paused or x.is_closing)]

    def report(self) -> list[bytes]:
        fields = []
        for number, stream in list(self.open.items()):
            stream.flush()
            data = (b"" if stream.backlog else None) if stream.is_closing else stream.receive()
            if data is None:
                self.open.pop(number).end.close()
            else:
                fields += [b"%d" % number, b"1" if stream.backlog else b"", data]
        return fields

    def take(self, report: list[bytes]) -> None:
        rows = dict(zip(map(int, report[::3]), zip(report[1::3], report[2::3], strict=True), strict=True))
        for number, stream in self.open.items():
            has_backlog, data = rows.get(number, (b"", b""))
            if len(stream.backlog) + len(data) > CHUNK:
                raise ValueError("a connection sent more than it had room for")
            stream.is_closing |= number not in rows
            stream.is_paused, stream.backlog = bool(has_backlog), stream.backlog + data
            stream.flush()


class Listener:
    """The relay's port on the sandbox's loopback."""

    def __init__(self, module: bytes, trade: "Callable[[list[bytes]], list[bytes]]") -> None:
        """`module` is CPython's `_socket`, which images lack. `trade` swaps a report for the host's."""
        files.write(path := f"{wire.RUN_DIR}/_socket.so".encode(), module)
        loader = sys.modules["_imp"]
        spec = sys.modules["_frozen_importlib"].ModuleSpec("_socket", None, origin=path.decode())
        loader.exec_dynamic(sockets := loader.create_dynamic(spec))
        posix.unlink(path)  # So that no command can change the guest's code.
        self._sockets, self._trade, self._count = sockets, trade, 0
        self._last_turn = time.monotonic()
        self.streams, self.port = Streams(), sockets.socket()
        self.port.bind((b"127.0.0.1", wire.RELAY_PORT))
        self.port.listen(4096)
        self.port.setblocking(False)

    def take_turn(self) -> bool:
        """Pass on what has come from either side, and tell whether the command may go on."""
        while len(self.streams.open) < MOST_STREAMS:
            try:
                end = self._sockets.socket(fileno=self.port._accept()[0])
            except OSError:
                break
            end.setsockopt(self._sockets.IPPROTO_TCP, self._sockets.TCP_NODELAY, 1)
            self._count += 1
            self.streams.add(self._count, end)
        if self.streams.open or time.monotonic() > self._last_turn + _LONGEST_SILENCE:
            if (answer := self._trade(self.streams.report())) == STOP:
                return False
            self.streams.take(answer)
            self._last_turn = time.monotonic()
        return True

"""Reaching a Ray cluster, or starting one on this machine."""

import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._private.node import Node

from repairgym.errors import InputError, SetupError
from repairgym.executors.local import wait_for

_OBJECT_STORE_BYTES = 1_000_000_000
"""Only tasks, results and weights pass through it, and Ray would take a third of the memory."""
_connecting = threading.Lock()
_address: str | None = None


def connect(address: str | None = None) -> None:
    """Join the cluster at `address`; without one, the one this process is in, RAY_ADDRESS, or a new one."""
    global _address
    with _connecting:
        if ray.is_initialized():
            if address not in (None, "auto", _address, ray.get_runtime_context().gcs_address):
                raise InputError(
                    f"This process is in another Ray cluster than {address}. Call ray.shutdown() first."
                )
            return
        _address = address or os.environ.get("RAY_ADDRESS") or "local"
        _on_lasting_thread(_start if _address == "local" else _join, _address)


@contextmanager
def starting_privately() -> Iterator[None]:
    """Nodes started in here are on loopback, and contact no other host."""
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Without a dashboard this server only gathers usage statistics. Even with those off, it asks the
    # metadata services of three clouds which one it runs in, and no setting prevents that.
    with patch.object(Node, "start_api_server"):
        yield


def _start(address: str) -> None:
    with starting_privately():
        _init(address, include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES)


def _join(address: str) -> None:
    if address != "auto":
        _require_listener(address)
    _init(address)


def _require_listener(address: str) -> None:
    """Ray itself would keep trying for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise InputError(f"{address!r} is no Ray address. Write HOST:PORT, as `ray start --head` prints it.")
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise SetupError(
            f"No Ray cluster answers at {address} ({error}). Run `ray start --head` there, "
            "or give `--executor ray` to use this machine."
        ) from None


def _init(address: str, **options: Any) -> None:
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    except Exception as error:
        raise SetupError(
            f"Ray did not start: {error} Check `ray status`, or use `--executor local`."
        ) from error


def _on_lasting_thread(start: Callable[[str], None], address: str) -> None:
    """Ray's processes die with the thread that starts them, and on the main one it takes over SIGTERM."""
    started = Future[None]()

    def run() -> None:
        try:
            start(address)
        except BaseException as error:  # noqa: BLE001 - handed to the caller's thread.
            started.set_exception(error)
        else:
            started.set_result(None)
            threading.Event().wait()

    threading.Thread(target=run, name="repairgym-ray", daemon=True).start()
    wait_for(started)

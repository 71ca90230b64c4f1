"""Starting a private Ray, or joining a cluster. Nothing else in the project calls `ray.init`.

Ray's defaults listen on every interface, probe a public address to learn the machine's own, and ask the
clouds' metadata services even with usage reports off. The private Ray does none of that.
"""

import logging
import os
import secrets
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import DEFAULT, patch

import psutil
import ray
from ray._private import node, ray_constants, utils, worker
from ray._private.authentication_test_utils import reset_auth_token_state
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from stream_engine.errors import RunError, UsageError
from stream_engine.runtime.scratch import scratch_folder

LOOPBACK = ("127.0.0.1", "localhost")
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
_OBJECT_STORE_BYTES = 2 << 30
_EXIT_SECONDS, _CONNECT_SECONDS = 3, 5


@contextmanager
def ray_session(address: str | bool) -> Iterator[str | None]:
    """Ray for the length of the block: the cluster at `address`, or for True a private one.

    One that the program has started itself is used and left running. A private one gives its folder.
    """
    if ray.is_initialized():
        yield None
        return
    with ExitStack() as stack:
        # Under `uv run`, Ray would otherwise package the working directory and reinstall everything.
        stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        with _own_sigterm_handler():
            folder = stack.enter_context(_joined(address) if isinstance(address, str) else _private())
        yield folder


def check_private_ray() -> None:
    """It has one node, so without that no actor can be replaced. Calls over a `Line` would not notice."""
    private: Any = worker.global_worker.node
    for name, process in private.dead_processes():
        raise RunError(f"Ray's {name} ended with status {process.returncode}. Start the engine again.")


@contextmanager
def private_settings() -> Iterator[None]:
    """Whatever Ray starts inside the block binds loopback, needs a token and contacts nothing."""
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_worker_niceness": "0",  # at its default of 15, any other busy program starves the actors
        # By default a learner's idle threads spin for milliseconds, on the cores that decoding needs.
        "GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "50000"),
        # Or a source actor's threads would each map, touch and unmap the memory of every batch.
        "MALLOC_ARENA_MAX": "1",
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
        "RAY_ROTATION_MAX_BYTES": str(8 << 20),
        "RAY_ROTATION_BACKUP_COUNT": "2",
    }
    # A token made here is never taken back: Ray's threads outlive its shutdown, and abort if they find none.
    if not AuthenticationTokenLoader.instance().has_token(ignore_auth_mode=True):
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    with ExitStack() as stack:
        stack.callback(reset_auth_token_state)  # Ray caches the mode and the token
        stack.enter_context(_environment(variables))
        stack.enter_context(_loopback_node())
        # The API server makes the metadata requests, and has no switch for them.
        stack.enter_context(patch.object(node.Node, "start_api_server"))
        reset_auth_token_state()
        yield


@contextmanager
def _loopback_node() -> Iterator[None]:
    """Despite its name this works on Linux, and it is the only way to a node address of 127.0.0.1."""
    with (
        _environment({ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # this process has read it already
    ):
        yield


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set these and later restore these alone: the program may change others in the meantime."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _private() -> Iterator[str]:
    # One node needs no autoscaler, and no logs are forwarded. Each would be a Python process to start.
    unneeded = patch.multiple(node.Node, start_monitor=DEFAULT, start_log_monitor=DEFAULT)
    with private_settings(), unneeded, scratch_folder() as folder:
        others = set(psutil.Process().children())
        started: set[psutil.Process] = set()
        try:
            ray.init(
                address="local",
                include_dashboard=False,
                resources={"TPU": 0},  # detecting TPUs asks a metadata service
                object_store_memory=min(_OBJECT_STORE_BYTES, psutil.virtual_memory().available // 4),
                _temp_dir=f"{folder}/r",  # Ray opens its folder to all users
                **_QUIET,
            )
            started = set(psutil.Process().children()) - others
            yield folder
        finally:
            _shut_down(started)


def _shut_down(started: set[psutil.Process]) -> None:
    """Ray does not wait for its workers and agents, so they are followed here."""
    family = set(started)
    for process in started:
        with suppress(psutil.NoSuchProcess):
            family.update(process.children(recursive=True))
    ray.shutdown()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(family, timeout=_EXIT_SECONDS)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    host, _, port = address.rpartition(":")
    if address != "auto":
        if not port.isdecimal() or "/" in host or not host:
            raise UsageError(f"The Ray address must be HOST:PORT or auto, not {address!r}.")
        try:  # Ray itself would retry for minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except (OSError, OverflowError) as error:
            raise UsageError(f"No Ray cluster answers at {address}: {error}") from error
    with ExitStack() as stack:
        if host in LOOPBACK:
            stack.enter_context(_loopback_node())
        stack.callback(ray.shutdown)
        try:
            ray.init(address=address, **_QUIET)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise UsageError(f"Cannot join the Ray cluster at {address}: {error}") from error
        yield


@contextmanager
def _own_sigterm_handler() -> Iterator[None]:
    """Keep the program's handler. Ray installs one in Python that exits, and one in C++ that aborts."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with patch.object(utils, "set_sigterm_handler"):
            yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)

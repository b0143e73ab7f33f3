"""The Prefect server that records runs: the configured one, or else a local one on loopback.

Other users of the machine can reach loopback, so a local server always requires a secret.
"""

import atexit
import gc
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tubeflow.errors import ClusterError

LOOPBACK_HOST = "127.0.0.1"
START_TIMEOUT_S = 300
STOP_TIMEOUT_S = 10
# A server for a single run needs no schedules, UI or block types.
_EPHEMERAL_SERVER_ENVIRONMENT = {
    "PREFECT__SERVER_EPHEMERAL": "1",
    "PREFECT_UI_ENABLED": "false",
    "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
    "PREFECT_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",  # or a full server would skip them too
}
_ephemeral_server_lock = threading.Lock()


@dataclass(frozen=True)
class LocalServer:
    """A Prefect server in a subprocess. Requests queue at its socket until it is ready."""

    api_url: str
    auth_string: str = field(repr=False)


def may_have_configured_server() -> bool:
    """Return False only if no source of Prefect's settings names a server. Imports no Prefect."""
    environment = {name.upper(): value for name, value in os.environ.items()}
    if any(map(environment.get, ["PREFECT_API_URL", "PREFECT_PROFILE", "PREFECT_PROFILES_PATH"])):
        return True
    home = Path(environment.get("PREFECT_HOME") or "~/.prefect").expanduser()
    keyword_by_path = {
        home / "profiles.toml": b"api_url",
        Path(".env"): b"prefect",
        Path("prefect.toml"): b"",
        Path("pyproject.toml"): b"tool.prefect",
    }
    for path, keyword in keyword_by_path.items():
        with suppress(OSError):
            if path.is_fifo() or keyword in path.read_bytes().lower():
                return True
    return False


@contextmanager
def connect_prefect_api(server: LocalServer | None = None) -> Iterator[str]:
    """Connect Prefect to a server during the block, once that server responds.

    Args:
        server: By default the configured server, or else that of `start_ephemeral_server`.

    Yields:
        The URL of the server's API.

    Raises:
        ClusterError: The server does not start, does not respond, or rejects the credentials.
    """
    import httpx
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    with ExitStack() as stack:
        if server is None and PREFECT_API_URL.value():
            _validate_configured_server(PREFECT_API_URL.value())
        else:
            server = server or start_ephemeral_server()
            try:
                httpx.get(f"{server.api_url}/health", timeout=START_TIMEOUT_S, trust_env=False)
            except httpx.TransportError as error:
                raise ClusterError(
                    "The Prefect server did not start. Set PREFECT_HOME to a new directory."
                ) from error
            stack.enter_context(
                temporary_settings(
                    {PREFECT_API_URL: server.api_url, PREFECT_API_AUTH_STRING: server.auth_string}
                )
            )
        stack.callback(EventsWorker.drain_all, timeout=STOP_TIMEOUT_S)
        stack.callback(APILogWorker.drain_all, timeout=STOP_TIMEOUT_S)
        yield PREFECT_API_URL.value()


def start_ephemeral_server() -> LocalServer:
    """Start a server that only records this process's runs, once. It stops with the process."""
    with _ephemeral_server_lock:
        return _spawn_ephemeral_server()


@contextmanager
def spawn_server(port: int, auth_string: str, *, ephemeral: bool = False) -> Iterator[LocalServer]:
    """Run a server on loopback during the block, without waiting for it to start.

    Args:
        port: The port, or 0 for any free port.
        auth_string: The `user:password` that clients must send.
        ephemeral: Whether to omit the schedules and the UI.

    Raises:
        ClusterError: The port is unavailable.
    """
    try:
        listener = socket.create_server((LOOPBACK_HOST, port))
    except OSError as error:
        raise ClusterError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another with "
            "--port, or set PREFECT_API_URL to use a running server."
        ) from error
    with listener:
        origin = f"http://{LOOPBACK_HOST}:{listener.getsockname()[1]}"
        environment = {
            "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": origin,  # Prefect's default is any origin
            "PREFECT_SERVER_UI_API_URL": "/api",
            "PREFECT_SERVER_API_MAX_PARAMETER_SIZE": "0",  # a shell glob can match 20,000 files
            "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL",
            **(_EPHEMERAL_SERVER_ENVIRONMENT if ephemeral else {}),
            **os.environ,
            # Unlike its arguments, a process's environment is readable only by its owner.
            "PREFECT_SERVER_API_AUTH_STRING": auth_string,
            "PREFECT_API_AUTH_STRING": auth_string,
        }
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__name__}_main", str(listener.fileno())],
            env=environment,
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # after Ctrl-C it must still record the run's final state
        )
    no_proxy_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if no_proxy_hosts != "*":
        os.environ["no_proxy"] = ",".join(filter(None, [no_proxy_hosts, LOOPBACK_HOST]))
    try:
        yield LocalServer(f"{origin}/api", auth_string)
    finally:
        try:
            process.communicate(timeout=STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def load_auth_string(path: Path) -> str:
    """Return the secret in `path`. Write a new one if it is missing or others can read it."""
    with suppress(FileNotFoundError, PermissionError), path.open() as file:
        status = os.fstat(file.fileno())
        is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
        if is_private and (auth_string := file.read().strip()):
            return auth_string
    auth_string = _generate_auth_string()
    write_private_file(path, auth_string)
    return auth_string


def write_private_file(path: Path, text: str) -> None:
    """Replace `path` atomically with a file that has mode 0600 from its creation."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(text)
    Path(file.name).replace(path)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the collector during large imports, which create millions of long-lived objects."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@cache
def _spawn_ephemeral_server() -> LocalServer:
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(spawn_server(0, _generate_auth_string(), ephemeral=True))


def _generate_auth_string() -> str:
    return f"tubeflow:{secrets.token_urlsafe(32)}"


def _validate_configured_server(api_url: str) -> None:
    import httpx
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if client.api_healthcheck():
            raise ClusterError(
                f"Cannot connect to a Prefect server at {api_url}. "
                "Start it, or unset PREFECT_API_URL."
            )
        try:
            client.hello()  # unlike the health check, this requires authentication
        except httpx.HTTPStatusError as error:
            raise ClusterError(
                f"The Prefect server at {api_url} answered with status "
                f"{error.response.status_code}. Set PREFECT_API_AUTH_STRING to its secret, "
                "with the line that `tubeflow serve` prints."
            ) from error

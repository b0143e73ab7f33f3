"""The process of a local Prefect server. Its argument is the descriptor of a listening socket."""

import os
import re
import socket
import sys
import threading
import time

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tubeflow.flows.runtime.prefect_server import pause_garbage_collection

# Any port is valid, since an SSH tunnel can listen on another one.
_LOOPBACK_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


def restrict_to_same_origin(app: ASGIApp) -> ASGIApp:
    """Wrap `app` so that it answers 403 unless Host is loopback, and any Origin equals Host.

    A web page can reach loopback directly, with its own Origin, or by DNS rebinding, with its own
    Host. CORS stops neither WebSockets nor simple requests.
    """

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            host, origins = headers.get("host", ""), set(headers.getlist("origin"))
            if not _LOOPBACK_HOST_PATTERN.fullmatch(host) or origins - {f"http://{host}"}:
                response = PlainTextResponse("The Host or Origin is not this server's.", 403)
                return await response(scope, receive, send)
        await app(scope, receive, send)

    return handle_request


def run_server(listener: socket.socket) -> None:
    """Serve until standard input closes, which it does however the parent process exits."""
    with pause_garbage_collection():
        import filelock
        import uvicorn
        from prefect.server.api.server import create_app
        from prefect.settings import PREFECT_HOME

        app = restrict_to_same_origin(create_app())
        # The timeout bounds the wait for clients that outlive a killed parent.
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=5))

    # Two servers that start concurrently must not both create or migrate the database.
    startup_lock = filelock.FileLock(PREFECT_HOME.value() / "tubeflow.lock", thread_local=False)
    startup_lock.acquire()

    def monitor_parent() -> None:
        while not server.started:
            time.sleep(0.05)
        startup_lock.release()
        sys.stdin.read()
        server.should_exit = True

    threading.Thread(target=monitor_parent, daemon=True).start()
    server.run([listener])


if __name__ == "__main__":
    run_server(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)  # the interpreter would take a second to unload Prefect

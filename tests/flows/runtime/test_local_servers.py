"""Access control of the servers that a run starts, with real clients on loopback."""

import subprocess
import sys

import httpx
import psutil
import pytest
from distributed import Security, rpc
from distributed.comm.core import FatalCommClosedError
from distributed.utils import sync
from prefect.settings import PREFECT_API_AUTH_STRING, temporary_settings

from tubeflow.errors import ClusterError
from tubeflow.flows.runtime.dask_cluster import Cluster
from tubeflow.flows.runtime.prefect_server import (
    connect_prefect_api,
    load_auth_string,
    may_have_configured_server,
    start_ephemeral_server,
)

CALL_FLOW_SCRIPT = """
import httpx, psutil
from tubeflow.flows import reprocess

reprocess("results")
(server,) = psutil.Process().children()
(port,) = [item.laddr.port for item in server.net_connections() if item.status == "LISTEN"]
print(httpx.post(f"http://127.0.0.1:{port}/api/flow_runs/count", trust_env=False).status_code)
"""


def list_listening_ports():
    return {
        connection.laddr.port
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]
        if process.status() != psutil.STATUS_ZOMBIE
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


def test_every_port_of_the_local_cluster_refuses_a_client_without_the_key(tmp_path):
    existing_ports = list_listening_ports()
    with Cluster(tmp_path, worker_count=1) as cluster:
        cluster.start_workers(1)
        client = cluster._client
        ports = list_listening_ports() - existing_ports
        assert len(ports) == 3, "the scheduler, a nanny and a worker, and no HTTP server"

        async def request_echo(address, security):
            arguments = security.get_connection_args("client")
            async with rpc(address, connection_args=arguments, timeout=0.5) as node:
                return await node.echo(data="reply")

        # This client trusts the cluster's certificate, so only the server can refuse it.
        other_key = Security.temporary()
        other_key.tls_ca_file = client.security.tls_ca_file
        for port in ports:
            tls_address, tcp_address = f"tls://127.0.0.1:{port}", f"tcp://127.0.0.1:{port}"
            with pytest.raises((OSError, FatalCommClosedError)):
                sync(client.loop, request_echo, tls_address, other_key)
            with pytest.raises(OSError):
                sync(client.loop, request_echo, tcp_address, Security())
            with pytest.raises(httpx.TransportError):
                httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)
            assert sync(client.loop, request_echo, tls_address, client.security) == "reply"


def test_command_server_requires_the_secret_and_its_own_origin(
    prefect_api_url, assert_server_is_private
):
    assert_server_is_private(prefect_api_url, start_ephemeral_server().auth_string)


@pytest.mark.usefixtures("prefect_api_url")  # creates the database
def test_flow_called_from_python_starts_a_server_that_requires_a_secret(tmp_path):
    command = [sys.executable, "-c", CALL_FLOW_SCRIPT]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).split()[-1] == "401"


def test_command_without_the_secret_names_the_variable(prefect_api_url):
    with (
        temporary_settings({PREFECT_API_AUTH_STRING: "tubeflow:wrong"}),
        pytest.raises(ClusterError, match=r"401\. Set PREFECT_API_AUTH_STRING"),
        connect_prefect_api(),
    ):
        pass


def test_secret_is_kept_while_private_and_replaced_once_readable_by_others(tmp_path):
    path = tmp_path / "secret"
    auth_string = load_auth_string(path)
    assert load_auth_string(path) == auth_string == path.read_text()
    path.chmod(0o644)
    assert load_auth_string(path) == path.read_text() != auth_string
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("home/profiles.toml", 'active = "a"\n[profiles.a]\nPREFECT_API_URL = "URL"'),
        (".env", "PREFECT_API_URL=URL"),
        ("prefect.toml", 'api.url = "URL"'),
        ("pyproject.toml", '[tool.prefect.api]\nurl = "URL"'),
    ],
)
def test_server_in_a_settings_file_is_noticed(tmp_path, monkeypatch, file_name, text):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    assert not may_have_configured_server()
    (tmp_path / file_name).write_text(text)
    assert may_have_configured_server()

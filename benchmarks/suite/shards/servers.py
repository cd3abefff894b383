"""SeaweedFS on loopback, behind a relay that delays requests and counts the bytes of replies."""

import asyncio
import json
import multiprocessing
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

LATENCY = 0.05  # seconds
BUCKET = "bench"
_HOST = "127.0.0.1"
_RIGHTS = ["Admin", "Read", "Write", "List"]
_IDENTITIES = [
    {"name": "anonymous", "actions": _RIGHTS},  # for uploads, and the peers that read plain URLs
    {
        "name": "test",
        "actions": _RIGHTS,
        "credentials": [{"accessKey": "test", "secretKey": "testsecret"}],
    },
]


class ObjectStore(NamedTuple):
    direct: str
    delayed: str
    secure: str  # delayed too. LitData takes nothing but HTTPS.
    sent: Any  # shared: the bytes that have come through the relay

    def put(self, name: str, content: bytes = b"") -> None:
        url = f"{self.direct}/{BUCKET}/{name}".rstrip("/")
        headers = {"Content-Type": "application/octet-stream"}
        urllib.request.urlopen(urllib.request.Request(url, content, headers, method="PUT")).close()


@contextmanager
def object_store(weed: str, folder: Path) -> Iterator[ObjectStore]:
    """Every client is given its address, and keys that are good for nothing else."""
    (config := folder / "s3.json").write_text(json.dumps({"identities": _IDENTITIES}))
    listeners = [socket.create_server((_HOST, 0), backlog=512) for _ in range(2)]
    ports = iter(_free_ports(9))
    s3_ports = next(ports), next(ports)
    command = [weed, "server", f"-dir={folder}", f"-ip={_HOST}", f"-ip.bind={_HOST}", "-s3"]
    command += [f"-s3.ip.bind={_HOST}", f"-s3.port={s3_ports[0]}", f"-s3.port.grpc={next(ports)}"]
    command += ["-s3.port.iceberg=0", "-master.telemetry=false", "-master.volumeSizeLimitMB=1024"]
    command += ["-volume.max=64"]
    command += [f"-s3.config={config}", f"-s3.port.https={s3_ports[1]}", *_certified(folder)]
    for service in ("master", "volume", "filer"):
        command += [f"-{service}.port={next(ports)}", f"-{service}.port.grpc={next(ports)}"]
    context = multiprocessing.get_context("fork")
    sent = context.RawValue("q")
    relays = [
        context.Process(target=_run_relay, args=(listener, port, sent), daemon=True)
        for listener, port in zip(listeners, s3_ports)
    ]
    plain, secure = (f"{_HOST}:{listener.getsockname()[1]}" for listener in listeners)
    store = ObjectStore(
        f"http://{_HOST}:{s3_ports[0]}", f"http://{plain}", f"https://{secure}", sent
    )
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, **quiet) as server:
        try:
            for relay in relays:
                relay.start()
            os.environ |= _client_environment(store.delayed, folder)
            _wait_for(store, server)
            yield store
        finally:
            server.kill()
            for relay in filter(multiprocessing.Process.is_alive, relays):
                relay.kill()


def _certified(folder: Path) -> list[str]:
    """The server's arguments for a certificate that is made here."""
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -keyout key.pem -out cert.pem"
    command += f" -subj /CN={_HOST} -addext subjectAltName=IP:{_HOST}"
    command += " -addext basicConstraints=critical,CA:FALSE"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return [f"-s3.cert.file={folder / 'cert.pem'}", f"-s3.key.file={folder / 'key.pem'}"]


def _client_environment(endpoint: str, folder: Path) -> dict[str, str]:
    return {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "testsecret",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_CA_BUNDLE": str(folder / "cert.pem"),
        "SSL_CERT_FILE": str(folder / "cert.pem"),
        "no_proxy": _HOST,
        "HF_ENDPOINT": f"http://{_HOST}:9",
        "HF_HOME": str(folder / "huggingface"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "LITDATA_DISABLE_VERSION_CHECK": "1",
    }


def _free_ports(count: int) -> list[int]:
    probes = [socket.create_server((_HOST, 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


def _wait_for(store: ObjectStore, server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            store.put("")
        with suppress(OSError):
            return store.put("ready", b"1")
        time.sleep(0.5)
    raise SystemExit("SeaweedFS did not start.")


def _run_relay(*arguments: Any) -> None:
    asyncio.run(_relay(*arguments))


async def _relay(listener: socket.socket, port: int, sent: Any) -> None:
    async def pump(source: Any, target: Any, is_request: bool) -> None:
        with suppress(OSError):
            while content := await source.read(1 << 20):
                if is_request:
                    await asyncio.sleep(LATENCY)
                else:
                    sent.value += len(content)
                target.write(content)
                await target.drain()
        target.close()

    async def serve(from_client: Any, to_client: Any) -> None:
        from_server, to_server = await asyncio.open_connection(_HOST, port, limit=1 << 20)
        await asyncio.gather(
            pump(from_client, to_server, True), pump(from_server, to_client, False)
        )

    await (await asyncio.start_server(serve, sock=listener)).serve_forever()

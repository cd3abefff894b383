"""From a bucket to two nodes that train: a real S3 server, a real Ray and real torchrun agents."""

import json
import os
import re
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests import corpora
from tests.servers import moto  # noqa: F401
from tests.support import ROOT, environment

OVERRIDES = [
    *corpora.PACKED.split(),
    'dataset.path="s3://bucket/web/*.jsonl.zst"',
    "dataset.index=s3://bucket/web.index",
    "split.blocks=true",  # as large data has by default
    *("sampler=blocks", "sampler.lanes=2"),  # 48 lanes would share these few blocks
    "prepare.engine=ray",
    "prepare.workers=2",
]
TRAINING = (
    "model._target_=mine.Model loader.batch_size=64 loader.num_workers=0 hydra.run.dir=run "
    "trainer.num_nodes=2 trainer.num_sanity_val_steps=0 "
    "trainer.max_epochs=1 trainer.accelerator=cpu trainer.enable_progress_bar=false"
)
MINE = """
import json, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(202, 1)

    def training_step(self, batch):
        with open(f"packs-{self.global_rank}.jsonl", "a") as file:
            print(*map(json.dumps, batch["input_ids"].tolist()), sep="\\n", file=file)
        return self.table(batch["input_ids"]).square().mean()

    def validation_step(self, batch):
        self.log("val/loss", self.table(batch["input_ids"]).mean(), sync_dist=True)
"""
# It forks a program for each line of its input, so that torch and Lightning are imported once.
LAUNCHER = """
import gc, json, os, runpy, sys
gc.disable()
import lightning, torch._dynamo, datamod.pipeline.pipeline
from datamod.system.atomic_write import write_atomically
from pathlib import Path
gc.freeze()
gc.enable()

while line := sys.stdin.readline():
    name, variables, arguments = json.loads(line)
    if os.fork():
        continue
    if child := os.fork():
        write_atomically(Path(f"{name}.status"), b"%d" % os.waitpid(child, 0)[1])
        os._exit(0)
    log = os.open(f"{name}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    os.environ.update(variables)
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    break
"""
READ = re.compile(
    rb"GET /bucket/(web/\S+) HTTP.*?range: bytes=(\d+)-(\d+)", re.DOTALL | re.IGNORECASE
)


@contextmanager
def watching(endpoint, on_read):
    """Gives the address of a relay, which reports each read of a shard with its length."""

    def pump(source, target):
        with suppress(OSError):
            while content := source.recv(1 << 16):
                if content.startswith(b"GET /bucket/web/"):
                    name, first, last = READ.match(content).groups()
                    on_read(name.decode(), int(last) + 1 - int(first))
                target.sendall(content)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def relay(client, *_):
        with socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2]))) as server:
            replies = threading.Thread(target=pump, args=(server, client), daemon=True)
            replies.start()
            pump(client, server)
            replies.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as server:
        server.daemon_threads = True
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@contextmanager
def started(launcher, name, arguments, on_read):
    """A program with an empty cache of its own, which writes to NAME.log. Gives its wait."""

    def wait():
        status = Path(f"{name}.status")
        while not status.exists() and launcher.poll() is None:
            time.sleep(0.1)
        assert status.read_text() == "0", Path(f"{name}.log").read_text()

    with watching(os.environ["AWS_ENDPOINT_URL"], on_read) as relay:
        variables = {"DATAMOD_CACHE": os.path.abspath(name), "AWS_ENDPOINT_URL": relay}
        print(json.dumps([name, variables, arguments]), file=launcher.stdin, flush=True)
        yield wait


@pytest.fixture
def launcher(moto):  # noqa: F811
    env = environment(GLOO_SOCKET_IFNAME="lo", RAY_ADDRESS="local")
    env["RAY_worker_niceness"] = "0"  # or other tests would starve Ray's workers
    command = [sys.executable, "-c", LAUNCHER]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, text=True) as process:
        yield process
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.Error):
                each.kill()


def prepare_and_lose_a_worker(launcher):
    """Returns the bytes read of each shard."""
    read, killed = Counter(), []

    def on_read(name, length):
        read[name] += length
        if name == "web/005.jsonl.zst" and not killed:
            for child in psutil.Process(launcher.pid).children(recursive=True):
                with suppress(psutil.Error):
                    if not killed and re.match(r"ray::\S*_run", " ".join(child.cmdline())):
                        child.kill()
                        killed.append(child)

    with started(launcher, "login", ["datamod", "prepare", *OVERRIDES], on_read) as wait:
        wait()
    assert killed
    return read


def train_on_two_nodes(launcher):
    """Returns the bytes that each has read of each shard."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = f"torch.distributed.run --nnodes=2 --master-addr=127.0.0.1 --master-port={port}"
    reads, waits = [Counter(), Counter()], []
    with ExitStack() as stack:
        for node, read in enumerate(reads):
            command = [*launch.split(), f"--node-rank={node}", "--local-addr=127.0.0.1"]
            command += ["--start-method=fork", "--run-path", str(ROOT / "train.py")]
            command += [*OVERRIDES, *TRAINING.split()]
            count = lambda name, length, read=read: read.update({name: length})  # noqa: E731
            waits.append(stack.enter_context(started(launcher, f"node-{node}", command, count)))
        for wait in waits:
            wait()
    return reads


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ray_loses_a_worker_and_two_nodes_then_read_only_their_own_blocks(moto, launcher):  # noqa: F811
    sizes = {path.as_posix(): path.stat().st_size for path in corpora.write(files=24)}
    total, largest = sum(sizes.values()), max(sizes.values())
    moto.create_bucket(Bucket="bucket")
    for name in sizes:
        moto.upload_file(name, "bucket", name)
    Path("mine.py").write_text(MINE)

    prepared = prepare_and_lose_a_worker(launcher)
    assert ": 24 files" in Path("login.log").read_text()
    index = moto.list_objects_v2(Bucket="bucket", Prefix="web.index/")["Contents"]

    reads = train_on_two_nodes(launcher)
    assert total <= prepared.total() <= total + 3 * largest
    assert moto.list_objects_v2(Bucket="bucket", Prefix="web.index/")["Contents"] == index
    assert all(read.total() <= total / 2 + 3 * largest for read in reads), reads
    first, second = (Path(f"packs-{rank}.jsonl").read_text().splitlines() for rank in range(2))
    packs = int(
        re.search(r"data:    (\d+) train", Path("login.log").read_text().replace(",", ""))[1]
    )
    assert len(first) == len(second) and len({*first, *second}) == packs

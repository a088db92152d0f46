"""A real S3 server on loopback."""

import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from rollserve.errors import UnavailableError
from rollserve.store.bucket import Bucket
from tests.support import programs
from tests.support.ports import free_port
from tests.support.service import wait_for


@contextmanager
def serving_s3(folder):
    ports = {}
    for part in ("master", "volume", "filer", "s3"):
        ports |= {f"{part}.port": free_port(), f"{part}.port.grpc": free_port()}
    flags = [f"-{name}={port}" for name, port in ports.items()]
    flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port.iceberg=0", "-volume.max=40"]
    flags += [f"-dir={folder}", "-master.volumeSizeLimitMB=64", "-master.telemetry=false"]
    given = {
        "ACCESS_KEY_ID": "tester",
        "SECRET_ACCESS_KEY": uuid.uuid4().hex,
        "REGION": "us-east-1",
    }
    given |= {"ENDPOINT": f"http://127.0.0.1:{ports['s3.port']}", "ALLOW_HTTP": "true"}

    def takes_writes():
        with suppress(UnavailableError):
            return Bucket("s3://bucket").create("probe", b"The first write makes the bucket.")

    with pytest.MonkeyPatch.context() as patch:
        for name, value in given.items():
            patch.setenv(f"AWS_{name}", value)
        with programs.running(folder / "log", "weed", "server", *flags, cwd=folder):
            wait_for(takes_writes)
            yield "s3://bucket"
    for port in ports.values():
        for socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            socket.unlink()

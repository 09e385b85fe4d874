"""Fixtures for a real S3-compatible server on this machine: SeaweedFS, if `weed` is at hand."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack

import pytest
from pyarrow import fs

WEED = os.environ.get("RAYBP_WEED") or shutil.which("weed")
KEY, SECRET = "tester", "not-a-real-secret"


@pytest.fixture(scope="session")
def local_credentials():
    """With these, the S3 client looks for nothing in a cloud's metadata service. Actors inherit them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_ACCESS_KEY_ID", KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        yield


@pytest.fixture(scope="session")
def s3(tmp_path_factory, local_credentials):
    """Yield a function from a name to its URI in a new bucket."""
    if not WEED:
        pytest.skip("SeaweedFS's weed is not on PATH, and RAYBP_WEED does not name it")
    folder = tmp_path_factory.mktemp("weed")
    identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    with ExitStack() as held:
        ports = {
            f"{service}.port{kind}": held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[
                1
            ]
            for service in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
    flags = ["-ip=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=40"]
    flags += [
        "-s3",
        "-s3.config=s3.json",
        "-s3.port.iceberg=0",
        *(f"-{k}={port}" for k, port in ports.items()),
    ]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen([WEED, "server", "-dir=.", *flags], cwd=folder, stdout=log, stderr=log)
    options = f"?endpoint_override=127.0.0.1:{ports['s3.port']}&scheme=http&region=us-east-1"
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if server.poll() is not None or not probe.connect_ex(("127.0.0.1", ports["s3.port"])):
                    break
            time.sleep(0.1)
        assert server.poll() is None, (folder / "log").read_text()
        fs.FileSystem.from_uri(f"s3://graphs{options}&allow_bucket_creation=true")[0].create_dir("graphs")
        yield lambda name: f"s3://graphs/{name}{options}"
    finally:
        server.kill()
        server.wait()

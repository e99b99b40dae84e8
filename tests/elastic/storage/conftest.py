import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dualplane.elastic.commit.memory.host_memory import HostMemory, free
from dualplane.system import lifetime
from tests.elastic.storage.support import KEY, SECRET, Bucket, set_rules


@pytest.fixture(scope="package")
def port():
    if not all(map(importlib.util.find_spec, ("moto", "s3fs"))):
        pytest.skip("needs moto and s3fs")
    command = [sys.executable, Path(__file__).with_name("server.py")]
    env = {**os.environ, "S3_UPLOAD_PART_MIN_SIZE": "1024"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as server:
        yield int(server.stdout.readline())
        server.kill()


@pytest.fixture
def bucket(port, monkeypatch):
    """A new bucket, and an environment that leads only there. Only ranks and subprocesses may import s3fs."""
    for name in [
        name for name in os.environ if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy")
    ]:
        monkeypatch.delenv(name)
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}
    settings |= {"EC2_METADATA_DISABLED": "true", "CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    yield Bucket()
    set_rules()
    for folder in (folder for launch in lifetime.launches() for folder in lifetime.state_folders(launch.folder)):
        seals = [seal for slots in HostMemory(folder).sealed().values() for _, seal in slots]
        if any(seal.destination and seal.destination.directory.startswith(b"s3://test-") for seal in seals):
            free(folder)

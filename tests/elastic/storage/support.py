"""The tests' own view of the server, in plain HTTP."""

import json
import os
import re
import secrets
import urllib.request

KEY = "AKIADUMMYKEYID"
SECRET = "dummy/secret+access"


def request(method, path, data=None):
    signed = {"Authorization": "AWS4-HMAC-SHA256 Credential=test/20200101/us-east-1/s3/aws4_request"}
    headers = {"Content-Type": "application/octet-stream", **signed}
    asked = urllib.request.Request(f"{os.environ['AWS_ENDPOINT_URL']}/{path}", data, headers, method=method)
    with urllib.request.urlopen(asked, timeout=30) as reply:
        return reply.read()


def set_rules(*rules):
    """See `server.fault_for`. A stalled request fails once its rule is gone."""
    request("POST", "_rules", json.dumps(rules).encode())


def report():
    return {"faults": 0, "sent": 0} | json.loads(request("GET", "_report"))


class Bucket:
    def __init__(self):
        self.name = f"test-{secrets.token_hex(4)}"
        self.url = f"s3://{self.name}/run"
        request("PUT", self.name)

    def files(self, prefix=""):
        """Those under `url`."""
        page = request("GET", f"{self.name}?list-type=2&max-keys=9999&prefix=run/{prefix}").decode()
        return re.findall("<Key>run/(.*?)</Key>", page)

    def listing(self):
        names = {key.partition("/")[0] for key in self.files()} - {"DUALPLANE_RUN.json"}
        return sorted(name for name in names if not name.startswith(".owner-"))

    def uploads(self):
        return re.findall("<Key>run/(.*?)</Key>", request("GET", f"{self.name}?uploads").decode())

    def fill(self, keys):
        """Add empty files in one request."""
        request("POST", "_fill", json.dumps([[self.name, f"run/{key}"] for key in keys]).encode())

    def call(self, method, key, data=None):
        return request(method, f"{self.name}/run/{key}", data)

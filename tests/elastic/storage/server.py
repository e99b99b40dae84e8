"""moto's S3 server on loopback, behind a wrapper that injects faults. It prints its port, and ends with its input."""

import collections
import json
import logging
import re
import sys
import threading
import time

from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

MOTO = create_backend_app("s3")
ONE_AT_A_TIME = threading.Lock()  # moto's buckets are not safe for threads.
rules, seen, counts = [], [], collections.Counter()


def fault_for(line, signature):
    """A rule applies to each `every`th request that it matches, after `skip` of them, and `times` times."""
    for rule in list(rules):
        if re.search(rule.get("match", ""), line) and rule.get("key", "") in signature:
            rule["n"] = rule.get("n", 0) + 1
            number = rule["n"] - rule.get("skip", 0)
            if number > 0 and number % rule.get("every", 1) == 0 and rule.get("times", 1) > 0:
                rule["times"] = rule.get("times", float("inf")) - 1
                counts["faults"] += 1
                return rule
    return {}


@Request.application
def serve(request):
    if request.path == "/_rules":
        rules[:] = json.loads(request.data)
        return Response("null")
    if request.path == "/_report":
        return Response(json.dumps({"seen": seen, **counts}))
    if request.path == "/_fill":
        with ONE_AT_A_TIME:
            for bucket, key in json.loads(request.data):
                s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(bucket, key, b"")
        return Response("null")
    line = f"{request.method} {request.full_path}"
    signature = request.headers.get("Authorization", "")
    fault = fault_for(line, signature)
    while fault.get("stall") and any(rule is fault for rule in rules):
        time.sleep(0.02)
    if not fault or fault.get("after"):
        with ONE_AT_A_TIME:
            seen.append(line)
            reply = Response.from_app(MOTO, request.environ, buffered=True)
        counts["sent"] += len(reply.get_data()) if request.method == "GET" else 0
        if not fault:
            return reply
    else:
        request.get_data()
    text = f"<Error><Code>{fault.get('code', 'InternalError')}</Code><Message>{signature}</Message></Error>"
    return Response(text, fault.get("status", 500))


if __name__ == "__main__":
    logging.disable(logging.INFO)
    server = make_server("127.0.0.1", 0, serve, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()

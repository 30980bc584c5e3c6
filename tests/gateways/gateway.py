"""A real `dsec gateway`, and a plain HTTP client for it."""

import json
import subprocess
import urllib.error
import urllib.request
from contextlib import contextmanager

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def gateway(cluster, *flags, env=None, image="python", stderr=None):
    """Gives the process, with `variables` and `url`. `image=None` is the default one."""
    flags = ("--code-image", image, *flags) if image else flags
    own = dict.fromkeys(("TMPDIR", "XDG_STATE_HOME"), str(cluster.home))  # go with the cluster
    env = own | (env or {})
    with cluster.spawn(
        "gateway", "--json", *flags, env=env, stdout=subprocess.PIPE, stderr=stderr
    ) as process:
        try:
            process.variables = json.loads(process.stdout.readline())
            process.url = process.variables["SANDBOX_FUSION_URL"]
            yield process
        finally:
            process.terminate()


def send(url, body=None, headers=None):
    """The status and the JSON of the answer. Without a body, it is a GET."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    try:
        answer = OPENER.open(urllib.request.Request(url, data, headers or {}), timeout=170)
    except urllib.error.HTTPError as error:
        answer = error
    with answer:
        return answer.status, json.load(answer)


def run_code(url, code, language="python", **fields):
    status, answer = send(url, {"code": code, "language": language, **fields})
    assert status == 200, answer
    return answer


def ending(result):
    return result and (result["status"], result["return_code"])

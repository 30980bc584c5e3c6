"""Ways to look at a sandbox and at the cluster from outside."""

from pathlib import Path

from tests.cluster import until


def sleepers(box):
    """The arguments of the sandbox's live `sleep` processes."""
    lines = (line.split() for line in box.run(["ps", "-o", "args"]).text.splitlines())
    return {words[1] for words in lines if len(words) == 2 and words[0] == "sleep"}


def await_file(box, path):
    until(lambda: box.run(["test", "-e", path]).exit_code == 0)


def when(path):
    """Shell text that waits until the test makes this file."""
    return f"until [ -e {path} ]; do sleep .02; done"


def read_until(stream, wanted):
    seen = b""
    while wanted not in seen:
        seen += next(stream)
    return seen


def peak_mb(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024

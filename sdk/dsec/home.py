"""Where a client finds its cluster."""

import os
from pathlib import Path

from dsec_events.errors import Unavailable


def home() -> Path:
    """The embedded cluster's folder: `DSEC_HOME`, or `~/.dsec`."""
    return Path(os.environ.get("DSEC_HOME") or "~/.dsec").expanduser().absolute()


def cluster_url() -> str:
    """`DSEC_URL` if it is set, else the URL of the cluster that runs in `home()`."""
    if url := os.environ.get("DSEC_URL"):
        return url
    try:
        return (home() / "url").read_text().strip()
    except FileNotFoundError:
        advice = "Start one with `dsec up --detach`, or set DSEC_URL."
        raise Unavailable(f"no cluster runs in {home()}. {advice}") from None
    except OSError as error:
        advice = "Set DSEC_URL to what `sudo dsec url` prints."
        raise Unavailable(f"cannot read {error.filename}: {error.strerror}. {advice}") from None

"""Where the `dsec` command starts. It imports little, so that Ctrl-C is quiet from the outset."""

import gc
import os
import signal
import sys

_BY_SIGNAL = 128


def _exit_in_order(number: int, _: object) -> None:
    sys.exit(_BY_SIGNAL + number)


def _open_closed_streams() -> None:
    """Otherwise the next file that we open, a lock or a socket, would be taken for one of them."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))


def _import_nats() -> None:
    """Without aiohttp, which it wants only for WebSockets and which is slow to import."""
    if "aiohttp" not in sys.modules and not os.environ.get("DSEC_URL", "").startswith("ws"):
        sys.modules["aiohttp"] = None  # type: ignore[assignment]
        import nats  # noqa: F401

        del sys.modules["aiohttp"]


def main() -> None:
    # There is nothing to undo yet, and an import may swallow an exception or turn it into another.
    on_interrupt = signal.getsignal(signal.SIGINT)
    if on_interrupt is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    _open_closed_streams()
    gc.disable()  # imports make many objects and no garbage
    _import_nats()
    from dsec_cli import completion
    from dsec_cli.app import app

    gc.freeze()
    gc.enable()
    # These unwind as Ctrl-C does, so that `run` stops its sandbox and `shell` resets the terminal.
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _exit_in_order)
    try:
        signal.signal(signal.SIGINT, on_interrupt)
        with completion.whole_words():
            app(prog_name="dsec")
    except KeyboardInterrupt:
        sys.exit(_BY_SIGNAL + signal.SIGINT)

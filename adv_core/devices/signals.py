"""Putting off Ctrl-C and SIGTERM until the loop has saved, and answering Ctrl-C at once."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator

from adv_core.display import say_on_any_host

# SIGHUP comes when the terminal closes. Windows has none.
_DEFERRED = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[list[int]]:
    """Collects the first signal in the list it yields, and delivers it when the block ends.

    A second signal acts at once. Python handles signals on the main thread only.
    """
    received: list[int] = []
    numbers = _DEFERRED if _on_main_thread() else []
    handlers = {number: signal.getsignal(number) for number in numbers}
    handlers = {n: h for n, h in handlers.items() if h not in (signal.SIG_IGN, None)}

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def note(number: int, _frame: object) -> None:
        received.append(number)
        restore()

    for number in handlers:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
    if received:
        # Raising it again would count as a second Ctrl-C, so a handler in Python is just called.
        handler = handlers.get(signal.Signals(received[0]))
        if callable(handler):
            handler(received[0], None)
        else:
            signal.raise_signal(received[0])
        raise KeyboardInterrupt  # the caller's own handler returned, but the block was cut short


@contextlib.contextmanager
def acknowledged_interrupts() -> Iterator[None]:
    """Answers a first Ctrl-C at once, and ends the process at a second.

    Python runs no signal handler while XLA compiles or computes, which can take minutes. So a
    thread listens on the wakeup socket, which Python's own low-level handler writes to.
    """
    if not _on_main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def listen() -> None:
        is_stopping = False
        while number := reader.recv(1):
            if number[0] != signal.SIGINT:
                continue
            if is_stopping:
                os._exit(128 + signal.SIGINT)  # a run folder survives a kill at any moment
            is_stopping = True
            say_on_any_host("Interrupted: saving any training first. Ctrl-C again quits at once.")

    listener = threading.Thread(target=listen, name="interrupts", daemon=True)
    listener.start()
    previous = signal.set_wakeup_fd(writer.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        writer.close()
        listener.join()
        reader.close()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

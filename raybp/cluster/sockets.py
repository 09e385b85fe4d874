"""Unix sockets between the actors of one node. An envelope crosses one in a tenth of the time of a Ray call."""

import contextlib
import ctypes
import os
import selectors
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable

import msgpack
import numpy as np

from raybp.runtime.shard import Envelope

_LENGTH_BYTES = 4
_BUFFER_BYTES = 2**22  # The system may allow less.
_current_core = getattr(ctypes.CDLL(None), "sched_getcpu", None) if sys.platform == "linux" else None


class Sockets:
    """One actor's ends. All actors `listen`, then all `connect`, and then all `accept`, which ends the listening.

    Any of these may fail, as on Windows. Envelopes then go by Ray.
    """

    def __init__(self, deliver: Callable[[Envelope, float], None]) -> None:
        self._deliver = deliver
        self._outgoing: dict[int, socket.socket] = {}  # By shard.
        self._reader: threading.Thread | None = None
        self._listener: socket.socket | None = None
        self._listening = contextlib.ExitStack()

    def listen(self) -> str | None:
        """Return this actor's address. It lies in a folder that only this user may enter."""
        self._stop_listening()
        try:
            folder = tempfile.mkdtemp(prefix="raybp-")
            self._listening.callback(shutil.rmtree, folder, ignore_errors=True)
            listener = self._listening.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(os.path.join(folder, "s"))
            listener.listen()
        except (OSError, AttributeError):
            self._stop_listening()
            return None
        self._listener = listener
        return listener.getsockname()

    def connect(self, addresses: dict[int, str]) -> None:
        """Replace the sockets to other shards."""
        while self._outgoing:
            self._outgoing.popitem()[1].close()
        for shard, address in addresses.items():
            with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
                link = undo.enter_context(socket.socket(socket.AF_UNIX))
                link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
                link.connect(address)
                self._outgoing[shard], _ = link, undo.pop_all()

    def accept(self) -> None:
        if self._listener is None:
            return
        incoming = selectors.DefaultSelector()
        self._listener.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                link = self._listener.accept()[0]
                link.setblocking(True)
                incoming.register(link, selectors.EVENT_READ, link)
        self._stop_listening()
        self._reader = threading.Thread(
            target=self._receive, args=(incoming,), name="raybp-sockets", daemon=True
        )
        self._reader.start()

    def read_on_this_core(self) -> None:
        """Move the reading thread to the core of this one, which is about to wait for it.

        Linux would wake it on the sender's core, where it can wait for milliseconds behind the sender's next step.
        """
        reader = self._reader
        if _current_core and reader and reader.native_id and reader.is_alive():
            with contextlib.suppress(OSError, ValueError):
                os.sched_setaffinity(reader.native_id, [_current_core()])

    def send(self, envelope: Envelope) -> bool:
        """Return False if there is no socket to the target, or no longer one."""
        link = self._outgoing.get(envelope.target)
        if link is None:
            return False
        layouts = [(array.dtype.str, array.shape) for array in envelope.arrays]
        head = msgpack.packb([envelope.header(), time.time(), layouts])
        try:
            link.sendall(len(head).to_bytes(_LENGTH_BYTES) + head)
            for array in envelope.arrays:
                link.sendall(array.ravel().view(np.uint8).data)
        except OSError:
            self._outgoing.pop(envelope.target).close()
            return False
        return True

    def _stop_listening(self) -> None:
        self._listener = None
        self._listening.close()

    def _receive(self, incoming: selectors.BaseSelector) -> None:
        """Read at all times, or two shards that send each other more than a buffer would wait for ever."""
        with incoming:
            while incoming.get_map():
                for key, _ in incoming.select():
                    try:
                        self._deliver(*_read_envelope(key.data))
                    except (OSError, MemoryError):  # The driver notices a peer that is gone, or a stall.
                        incoming.unregister(key.data).data.close()


def _read_envelope(link: socket.socket) -> tuple[Envelope, float]:
    length = int.from_bytes(_fill(link, np.empty(_LENGTH_BYTES, np.uint8)).data)
    header, sent, layouts = msgpack.unpackb(_fill(link, np.empty(length, np.uint8)).data)
    return Envelope.open(header, tuple(_fill(link, np.empty(shape, kind)) for kind, shape in layouts)), sent


def _fill(link: socket.socket, array: np.ndarray) -> np.ndarray:
    left = array.reshape(-1).view(np.uint8).data
    while left.nbytes:
        count = link.recv_into(left, 0, socket.MSG_WAITALL)
        if not count:
            raise ConnectionResetError
        left = left[count:]
    return array

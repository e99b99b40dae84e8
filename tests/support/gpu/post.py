"""Mail between the processes of a test, over Unix sockets: the simulated NCCL's network."""

import contextlib
import queue
import secrets
import threading
from multiprocessing.connection import Client, Listener


class Post:
    """Hands each letter to the receiver's `deliver`, in order. `departed` has the senders whose processes are gone."""

    def __init__(self, deliver):
        self.address = f"\0simulated-nccl-{secrets.token_hex(8)}"
        self.departed = set()
        self._deliver, self._outbox = deliver, queue.SimpleQueue()
        self._listener = Listener(self.address, backlog=16)
        _start(self._accept)
        _start(self._send)

    def send(self, address, letter, when_sent=lambda: None):
        self._outbox.put((address, letter, when_sent))

    def _send(self):
        lines = {}
        while True:
            address, letter, when_sent = self._outbox.get()
            with contextlib.suppress(OSError):
                if address not in lines:
                    lines[address] = Client(address)
                    lines[address].send(self.address)
                lines[address].send(letter)
            when_sent()

    def _accept(self):
        while True:
            _start(self._read, self._listener.accept())

    def _read(self, line):
        sender = None
        with contextlib.suppress(EOFError, OSError):
            sender = line.recv()
            while True:
                self._deliver(*line.recv())
        self.departed.add(sender)


def _start(work, *args):
    threading.Thread(target=work, args=args, name="simulated-nccl", daemon=True).start()

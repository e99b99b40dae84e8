"""Messages between the processes of a test, over Unix sockets."""

import contextlib
import queue
import secrets
import threading
from multiprocessing.connection import Client, Listener


class SocketMesh:
    """One process's end. Messages reach its `deliver` in order. `departed` has the senders whose processes are gone."""

    def __init__(self, deliver):
        self.address = f"\0simulated-nccl-{secrets.token_hex(8)}"
        self.departed = set()
        self._deliver, self._outbox = deliver, queue.SimpleQueue()
        self._listener = Listener(self.address, backlog=16)
        _start(self._accept)
        _start(self._send)

    def send(self, address, message, when_sent=lambda: None):
        self._outbox.put((address, message, when_sent))

    def _send(self):
        connections = {}
        while True:
            address, message, when_sent = self._outbox.get()
            with contextlib.suppress(OSError):
                if address not in connections:
                    connections[address] = Client(address)
                    connections[address].send(self.address)
                connections[address].send(message)
            when_sent()

    def _accept(self):
        while True:
            _start(self._read, self._listener.accept())

    def _read(self, connection):
        sender = None
        with contextlib.suppress(EOFError, OSError):
            sender = connection.recv()
            while True:
                self._deliver(*connection.recv())
        self.departed.add(sender)


def _start(work, *args):
    threading.Thread(target=work, args=args, name="simulated-nccl", daemon=True).start()

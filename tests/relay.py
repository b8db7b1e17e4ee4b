"""A TCP relay on loopback, to break connections with."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, address):
        self.lead_to(address)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._silenced = set()
        self.refusing = False
        # New connections are taken, and never answered.
        self.deaf = False
        self.connections = 0
        # The connection is cut, once, in place of passing on the bytes for which this is true.
        self.cut_when = lambda data: False
        # The first bytes for which this is true, in either direction, wait until `release` is set.
        self.hold_when = lambda data: False
        self.holding, self.release = threading.Event(), threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def lead_to(self, address):
        """For the connections that are made from now on."""
        host, port = address.rsplit(":", 1)
        self._target = host, int(port)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self.refusing:
                    near.close()
                    continue
                if self.deaf:
                    self._sockets.append(near)
                    continue
                try:
                    far = socket.create_connection(self._target)
                except ConnectionError:
                    near.close()
                    continue
                self.connections += 1
                self._sockets += near, far
                threading.Thread(target=self._carry, args=(near, far), daemon=True).start()

    def _carry(self, near, far):
        with contextlib.suppress(OSError):
            for end in near, far:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = threading.Thread(target=self._copy, args=(far, near, True), daemon=True)
        back.start()
        self._copy(near, far, False)
        back.join()
        # A long trial makes more connections than a process may keep open.
        if near not in self._silenced:
            near.close()
            far.close()

    def _copy(self, source, sink, from_server):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if from_server and self.cut_when(data):
                    self.cut_when = lambda data: False
                    break
                if not self.holding.is_set() and self.hold_when(data):
                    self.holding.set()
                    self.release.wait()
                if source not in self._silenced:
                    sink.sendall(data)
        if source not in self._silenced:
            _shut(source, sink)

    def silence(self):
        """The open connections pass nothing on from now on, not even their closing."""
        self._silenced.update(self._sockets)

    def cut(self):
        _shut(*self._sockets)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release.set()
        _shut(self._listener, *self._sockets)
        for each in self._listener, *self._sockets:
            each.close()


def _shut(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)

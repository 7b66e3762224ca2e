"""A TCP relay on loopback that can delay what it carries, or let its connections go silent."""

import contextlib
import queue
import socket
import threading
import time


class Relay:
    """`delay` is added to the round trip, half on each way."""

    def __init__(self, target: str, delay: float = 0.0) -> None:
        self._port, self._delay = int(target.rpartition(":")[2]), delay
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets: list[socket.socket] = []
        self._silenced: set[socket.socket] = set()
        self._threads: list[threading.Thread] = []
        self.is_cut, self.carried = False, 0
        self._spawn(self._accept)

    def _spawn(self, work, *arguments) -> None:
        self._threads.append(threading.Thread(target=work, args=arguments, daemon=True))
        self._threads[-1].start()

    def silence(self) -> None:
        """The present connections stay open, and carry nothing ever again."""
        self._silenced.update(self._sockets)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [near, far]
                if self.is_cut:
                    self.silence()
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    line: queue.SimpleQueue = queue.SimpleQueue()
                    self._spawn(self._read, source, line)
                    self._spawn(self._write, sink, line)

    def _read(self, source: socket.socket, line: queue.SimpleQueue) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                if source not in self._silenced:
                    self.carried += len(data)
                    line.put((time.monotonic() + self._delay / 2, data))
        line.put(None)

    def _write(self, sink: socket.socket, line: queue.SimpleQueue) -> None:
        with contextlib.suppress(OSError):
            while item := line.get():
                if (early := item[0] - time.monotonic()) > 0:
                    time.sleep(early)
                sink.sendall(item[1])
            if sink not in self._silenced:
                sink.shutdown(socket.SHUT_WR)

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, *_: object) -> None:
        for each in (self._listener, *self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join(5)
        for each in (self._listener, *self._sockets):
            each.close()

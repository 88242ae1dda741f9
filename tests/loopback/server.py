"""A threaded HTTP server on loopback. It knows nothing about models."""

import resource
import socket
import threading
from contextlib import suppress
from http import HTTPStatus

BACKLOG = 4096


class Connection:
    """One request and its response.

    Connections are never kept alive: a pooled one would outlive the event loop that opened it,
    or be shared by both sides of a fork.
    """

    def __init__(self, sock):
        self.reply_headers = {}
        self._socket = sock
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def read(self):
        """The request's path, headers and body, or None if the client left before it sent them."""
        with suppress(OSError), self._socket.makefile("rb") as file:
            first_line, headers = file.readline(), {}
            while (line := file.readline()).strip():
                name, _, value = line.decode("latin-1").partition(":")
                headers[name.lower()] = value.strip()
            length = int(headers.get("content-length", 0))
            body = file.read(length)
            if line and len(body) == length:
                return first_line.split()[1].decode(), headers, body
        return None

    def send_whole(self, status, content_type, body, *, drop=False):
        head = _head(status, content_type, {"Content-Length": len(body), **self.reply_headers})
        self._send(head + (body[: len(body) // 2] if drop else body))

    def start_stream(self, content_type):
        self._send(_head(200, content_type, {"Transfer-Encoding": "chunked", **self.reply_headers}))

    def send_part(self, data):
        self._send(b"%x\r\n%b\r\n" % (len(data), data))

    def end_stream(self):
        self.send_part(b"")

    def client_left(self):
        try:
            return not self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except OSError:
            return True

    def hang_up(self):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send(self, data):
        with suppress(OSError):
            self._socket.sendall(data)


def _head(status, content_type, headers):
    phrase = next((known.phrase for known in HTTPStatus if known == status), "Error")
    lines = [
        f"HTTP/1.1 {status} {phrase}",
        f"Content-Type: {content_type}",
        *(f"{name}: {value}" for name, value in headers.items()),
        "Connection: close",
        # The OpenAI and Anthropic SDKs obey this, which keeps tests of their retries quick.
        "Retry-After-Ms: 1",
    ]
    return "\r\n".join([*lines, "", ""]).encode()


class Server:
    """Calls `handle(connection)` on a new thread for each client."""

    def __init__(self, handle):
        _allow_open_files(2 * BACKLOG)
        self._handle = handle
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=BACKLOG)
        self.port = self._listener.getsockname()[1]
        self._open = {}
        self._closing = False
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def close(self):
        self._closing = True
        # Closing a socket does not wake the thread that accepts on it, but a client does.
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._acceptor.join()
        self._listener.close()
        for connection in self._open.copy().values():
            connection.hang_up()

    def _accept(self):
        while not self._closing:
            sock, _ = self._listener.accept()
            self._open[sock] = Connection(sock)
            threading.Thread(target=self._serve, args=(sock,), daemon=True).start()

    def _serve(self, sock):
        with sock:
            try:
                self._handle(self._open[sock])
            finally:
                self._open.pop(sock).hang_up()


def _allow_open_files(count):
    """A thousand clients in this process need more files than the usual soft limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))

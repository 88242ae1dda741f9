"""A loopback proxy in front of a Postgres. It counts round trips, and can lose a reply."""

import socket
import threading
from contextlib import suppress

_READY_FOR_QUERY = b"Z\0\0\0\5"  # The server ends each reply with this, and then its status.


class PostgresProxy:
    def __init__(self, server, database):
        self.statuses = []  # One for each round trip. "I" says that no transaction is open.
        self.loses_next_reply = False
        self.upstream = server.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        port = self._listener.getsockname()[1]
        self.url = server.url_of(database).replace(f":{server.port}/", f":{port}/")
        self._sockets = [self._listener]
        self._forgotten = set()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def forget_connections(self):
        """As a load balancer does with idle ones: they carry nothing more, and nobody is told."""
        self._forgotten.update(self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self.upstream))
                self._sockets += [client, server]
                for relay in (self._relay_requests, self._relay_replies):
                    threading.Thread(target=relay, args=(client, server), daemon=True).start()

    def _relay_requests(self, client, server):
        with suppress(OSError):
            while (data := client.recv(1 << 20)) and client not in self._forgotten:
                server.sendall(data)

    def _relay_replies(self, client, server):
        with suppress(OSError):
            while data := server.recv(1 << 20):
                if data[:-1].endswith(_READY_FOR_QUERY):
                    self.statuses.append(chr(data[-1]))
                    if self.loses_next_reply:
                        self.loses_next_reply = False
                        break
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)

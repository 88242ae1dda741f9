"""Loopback proxies that note what passes, and can lose a reply."""

import socket
import threading
from contextlib import suppress

_READY_FOR_QUERY = b"Z\0\0\0\5"  # Postgres ends each reply with this, and then its status.


def read_command(stream):
    """One whole command, however the network has cut or joined them."""
    command = stream.readline()
    for _ in range(int(command[1:] or 0)):
        size = stream.readline()
        command += size + stream.read(int(size[1:] or 0) + 2)
    return command


class _Relay:
    def __init__(self, port):
        self.upstream = port
        self._forgotten = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = [self._listener]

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
                latest = [b""]
                for relay in (self._relay_commands, self._relay_replies):
                    threading.Thread(
                        target=relay, args=(client, server, latest), daemon=True
                    ).start()


class PostgresProxy(_Relay):
    def __init__(self, server, database):
        super().__init__(server.port)
        self.url = server.url_of(database).replace(f":{server.port}/", f":{self.port}/")
        self.statuses = []  # One for each round trip. "I" says that no transaction is open.
        self.loses_next_reply = False

    def _relay_commands(self, client, server, _latest):
        with suppress(OSError):
            while (data := client.recv(1 << 20)) and client not in self._forgotten:
                server.sendall(data)

    def _relay_replies(self, client, server, _latest):
        with suppress(OSError):
            while data := server.recv(1 << 20):
                if data[:-1].endswith(_READY_FOR_QUERY):
                    self.statuses.append(chr(data[-1]))
                    if self.loses_next_reply:
                        self.loses_next_reply = False
                        break
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)


class Proxy(_Relay):
    """In front of a Redis."""

    def __init__(self, port):
        super().__init__(port)
        self.url = f"redis://127.0.0.1:{self.port}"
        self.commands = []
        self.lose_reply_to = None  # The reply to the next command with these bytes is lost.

    def _relay_commands(self, client, server, latest):
        with suppress(OSError), client.makefile("rb") as stream:
            while (command := read_command(stream)) and client not in self._forgotten:
                latest[0] = command
                self.commands.append(command)
                server.sendall(command)

    def _relay_replies(self, client, server, latest):
        with suppress(OSError):
            while data := server.recv(1 << 20):
                ran = not data.startswith(b"-")
                if ran and self.lose_reply_to and self.lose_reply_to in latest[0]:
                    self.lose_reply_to = None
                    client.shutdown(socket.SHUT_RDWR)
                else:
                    client.sendall(data)

"""A real redis-server on loopback."""

import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import time

import pytest

# Below the range that the system hands out, and apart from the other test workers' ports, so that
# nothing takes a port before its server binds it or while that server is down.
_ports = itertools.count(10_000 + os.getpid() % 100 * 200)


def free_ports(count):
    return list(itertools.islice(filter(_is_free, _ports), count))


def _is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


class RedisServer:
    """One server process. It can be killed, frozen and started again on the same port."""

    def __init__(self, directory, *options, cluster=False, config=None):
        self._redis = pytest.importorskip("redis", reason="redis-py is not installed")
        if not shutil.which("redis-server"):
            pytest.skip("redis-server is not installed")
        directory.mkdir(exist_ok=True)
        self.port, self.bus_port = free_ports(2)
        self.url = f"redis://127.0.0.1:{self.port}"
        self._log = directory / "redis.log"
        self._command = [
            *(["redis-server", str(config)] if config else ["redis-server", "--save", ""]),
            *("--bind", "127.0.0.1", "--port", str(self.port)),
            *("--dir", str(directory), "--logfile", str(self._log), *options),
        ]
        if cluster:  # --cluster-port needs Redis 7.
            self._command += ["--cluster-enabled", "yes", "--cluster-port", str(self.bus_port)]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        self._log.write_text("")
        self._process = subprocess.Popen(self._command)
        while not re.search("Ready to accept|Sentinel ID", log := self._log.read_text()):
            assert self._process.poll() is None, log
            time.sleep(0.005)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def client(self, **options):
        return self._redis.Redis(**{"host": "127.0.0.1", "port": self.port, **options})

    def command(self, *words):
        with self.client() as client:
            return client.execute_command(*words)

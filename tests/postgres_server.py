"""A real Postgres and a real PgBouncer on loopback."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.redis_server import free_ports

ROLE, ROLE_PASSWORD = "app", "s3cret-Word"

_database_numbers = itertools.count()


def _find(program):
    """Debian keeps these programs off the PATH."""
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [os.environ.get("PATH", ""), *map(str, versions), "/usr/sbin"]
    path = shutil.which(program, path=os.pathsep.join(folders))
    if not path:
        pytest.skip(f"{program} is not installed")
    return path


class _Server:
    """One process with a port and a folder. Neither program will run as root."""

    def __init__(self):
        self._psycopg = pytest.importorskip("psycopg", reason="psycopg is not installed")
        [self.port] = free_ports(1)
        # An unprivileged user cannot enter pytest's own temporary folders.
        self._temporary = tempfile.TemporaryDirectory(prefix="executionkit-")
        self._folder = Path(self._temporary.name)
        self._log = self._folder / "log"
        self._options = {"cwd": self._folder}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            self._options.update(user=nobody.pw_uid, group=nobody.pw_gid, extra_groups=[])

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()
        self._temporary.cleanup()

    def url_of(self, database, role=ROLE, password=ROLE_PASSWORD):
        return f"postgresql://{role}:{password}@127.0.0.1:{self.port}/{database}"

    def _start(self, command, ready):
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._options)
        while ready not in (text := self._log.read_text(errors="replace")):
            assert self._process.poll() is None, text
            time.sleep(0.005)

    def kill(self):
        """Stop at once, as in a crash. Unlike SIGKILL, this also ends Postgres's children."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()


class PostgresServer(_Server):
    """It can be killed, frozen and started again on the same port, and keeps its data.

    Its databases belong to ROLE, which is no superuser.
    """

    def __init__(self, **settings):
        initdb = Path(_find("initdb")).resolve()
        if b"--icu-locale" not in subprocess.check_output([initdb, "--help"]):
            pytest.skip("The tests need Postgres 15 or later")
        super().__init__()
        data = self._folder / "data"
        options = ["--no-sync", "--username=admin", "--encoding=UTF8", "--locale=C"]
        # As in most real databases, text does not sort by its bytes.
        options += ["--locale-provider=icu", "--icu-locale=en-US"]
        subprocess.run([initdb, *options, data], check=True, capture_output=True, **self._options)
        (data / "pg_hba.conf").write_text(
            "host all admin 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        )
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "fsync": "off",
            "max_connections": 200,
            **settings,
        }
        self._command = [initdb.with_name("postgres"), "-D", data]
        self._command += [f"--{name}={value}" for name, value in settings.items()]
        self._frozen = []

    def __enter__(self):
        self.start()
        self.run(f"CREATE ROLE {ROLE} LOGIN PASSWORD '{ROLE_PASSWORD}'")
        return self

    def start(self):
        self._start(self._command, ready="ready to accept connections")

    def kill(self):
        self.thaw()
        super().kill()

    def freeze(self):
        """Each connection has a process of its own, so each one is stopped."""
        with self.connect() as admin:
            self._process.send_signal(signal.SIGSTOP)
            os.waitpid(self._process.pid, os.WUNTRACED)
            others = admin.execute("SELECT pid FROM pg_stat_activity WHERE pid != pg_backend_pid()")
            self._frozen = [self._process.pid, *(pid for (pid,) in others)]
        self._signal_frozen(signal.SIGSTOP)

    def thaw(self):
        self._signal_frozen(signal.SIGCONT)
        self._frozen = []

    def _signal_frozen(self, number):
        for pid in reversed(self._frozen):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def connect(self, database="postgres"):
        """A superuser's connection."""
        return self._psycopg.connect(self.url_of(database, "admin", ""), autocommit=True)

    def run(self, statement, database="postgres"):
        """Run a statement as a superuser, and give its rows."""
        with self.connect(database) as admin:
            cursor = admin.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def create_database(self, options=""):
        name = f"budgets_{next(_database_numbers)}"
        self.run(f"CREATE DATABASE {name} OWNER {ROLE} {options}")
        return name

    def drop_database(self, name):
        self.run(f"DROP DATABASE {name} WITH (FORCE)")


class PgBouncer(_Server):
    """In transaction mode, where each transaction may get another of the server's connections."""

    def __init__(self, postgres):
        program = _find("pgbouncer")
        super().__init__()
        users, config = self._folder / "users.txt", self._folder / "pgbouncer.ini"
        users.write_text(f'"{ROLE}" "{ROLE_PASSWORD}"\n')
        config.write_text(
            f"""[databases]
* = host=127.0.0.1 port={postgres.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {self.port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {users}
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
server_reset_query_always = 1
"""
        )
        self._command = [program, config]

    def start(self):
        self._start(self._command, ready="process up")

    def kill(self):
        # PgBouncer has no handler for SIGQUIT, which a shell's background job starts out ignoring.
        self._process.kill()
        self._process.wait()

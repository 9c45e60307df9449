"""A PostgreSQL server of the tests' own, on loopback."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest
from sides import until


class Postgres:
    def __enter__(self):
        initdb = shutil.which("initdb") or max(
            Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
        )
        if initdb is None:
            pytest.skip("PostgreSQL is not installed")
        self._programs, self._folder = Path(initdb).resolve().parent, tempfile.mkdtemp()
        self._as = {"cwd": self._folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:  # which it refuses to run as
            shutil.chown(self._folder, "nobody")
            self._as["user"] = "nobody"
        command = [
            initdb,
            "-D",
            "data",
            "-U",
            "graftwork",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-sync",
        ]
        subprocess.run([*command, "--no-locale"], check=True, **self._as)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._url, self._numbers = (
            f"postgresql://graftwork@127.0.0.1:{self._port}",
            itertools.count(),
        )
        self.start()
        return self

    def start(self):
        def answers():
            if self._server is None or self._server.poll() is not None:
                command = [self._programs / "postgres", "-D", "data", "-p", str(self._port)]
                self._server = subprocess.Popen([*command, "-h", "127.0.0.1", "-k", ""], **self._as)
            with suppress(psycopg.OperationalError), psycopg.connect(f"{self._url}/postgres"):
                return True

        self._server = None
        until(answers)

    def kill(self):
        """As a power cut would, with every connection's process."""
        pid = self._server.pid
        self._server.send_signal(signal.SIGSTOP)
        children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()
        for own in (*map(int, children), pid):
            with suppress(ProcessLookupError):
                os.kill(own, signal.SIGKILL)
        self._server.wait()

    def new_database(self):
        name = f"run{next(self._numbers)}"
        with psycopg.connect(f"{self._url}/postgres", autocommit=True) as connection:
            connection.execute(f"create database {name}")
        return f"{self._url}/{name}"

    def __exit__(self, *_):
        self._server.send_signal(signal.SIGQUIT)
        self._server.wait()
        shutil.rmtree(self._folder)

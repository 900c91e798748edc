"""A `python` and a `pretrain` that start at once, for launchers that want a program: SLURM, Accelerate and our own.

Each is a small client, for which a fork with everything imported does the work.
"""

import fcntl
import json
import os
import runpy
import shlex
import signal
import socket
import sys
import tempfile
import threading
import traceback
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from tests.pipeline.launch.real import HERE, Started

# supervise is the parent of srun, which must stay among the processes that SLURM signals.
PYTHON = """#!/bin/sh
[ "$4" = supervise ] && exec {python} "$@"
exec {python} -I -S {client} {address} "$@"
"""
PRETRAIN = """#!/bin/sh
exec {stand_in} -P -m pipeline.cli "$@"
"""


@contextmanager
def forked_programs():
    """Yields the folder with the two programs."""
    with tempfile.TemporaryDirectory() as name, socket.socket(socket.AF_UNIX) as listener:  # its path must be short
        folder = Path(name)
        listener.bind(str(folder / "socket"))
        listener.listen(64)
        paths = {
            "python": sys.executable,
            "client": HERE / "fork_client.py",
            "address": folder / "socket",
            "stand_in": folder / "python",
        }
        for program, script in (("python", PYTHON), ("pretrain", PRETRAIN)):
            (folder / program).write_text(script.format(**{key: shlex.quote(str(paths[key])) for key in paths}))
            (folder / program).chmod(0o755)
        server = Started(folder, [], main=partial(_serve, listener, folder / "python"))
        try:
            yield folder
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _serve(listener, stand_in):
    sys.executable = str(stand_in)  # so that a fork's own workers are forks, too
    signal.signal(signal.SIGCHLD, lambda *_: _reap())
    while True:
        client, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            try:
                _attend(client)
            finally:
                os._exit(0)
        client.close()


def _reap():
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _attend(client):
    """Start the fork, pass the client's signals on to it, and send its exit status back."""
    files = socket.recv_fds(client, 1, 64)[1]
    stream = client.makefile("rb")
    request = json.loads(stream.readline())
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    pid = os.fork()
    if pid == 0:
        stream.close()
        client.close()
        _take_over(request, files)
    for file in files:
        os.close(file)

    def pass_signals_on():
        with suppress(OSError):
            for number in iter(partial(stream.read, 1), b""):
                os.kill(pid, number[0])
            os.kill(pid, signal.SIGKILL)  # as the client was

    threading.Thread(target=pass_signals_on, daemon=True).start()
    client.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _take_over(request, files):
    moved = [fcntl.fcntl(file, fcntl.F_DUPFD, max(request["files"]) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(moved, request["files"], strict=True):
        os.dup2(file, number)
        os.close(file)
    sys.stdin = os.fdopen(0, closefd=False)  # multiprocessing has put the null device there
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["env"])

    words = [word for word in request["words"] if word != "-P"]
    status = 0
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            sys.modules.pop(words[1], None)  # or runpy would warn
            runpy.run_module(words[1], run_name="__main__")
        else:
            sys.argv = words
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        status = traceback.format_exc()
    if not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
    sys.stdout.flush()
    os._exit(status)

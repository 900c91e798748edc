"""Stand in for a new interpreter: `fork_client.py SOCKET WORDS...` has a fork of the server run `python WORDS...`.

The fork gets this process's folder, variables, open files and signals, and this process ends as the fork does.
"""

import json
import os
import signal
import socket
import sys

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


def is_open(descriptor):
    try:
        return os.get_inheritable(descriptor)
    except OSError:
        return False


def main(address, *words):
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    files = [number for number in map(int, os.listdir("/dev/fd")) if is_open(number)]  # noqa: PTH208
    request = {"words": words, "folder": os.getcwd(), "env": dict(os.environ)}  # noqa: PTH109
    request |= {"files": files, "blocked": list(blocked)}
    server = socket.socket(socket.AF_UNIX)
    server.connect(address)
    socket.send_fds(server, [b"\n"], files)
    server.sendall(json.dumps(request).encode() + b"\n")

    for number in SIGNALS:
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    status = int(server.recv(16))
    if status < 0:
        if -status in SIGNALS:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])

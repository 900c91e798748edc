"""Real processes for tests. Forks of a server that has imported everything cost a tenth of a new interpreter."""

import multiprocessing
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from pipeline import cli
from tests.slurm_cluster import wait_until

HERE = Path(__file__).parent
PATIENCE_S = 300
ENV = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(HERE.parents[2])}
PRELOADED = ["tests.preloaded"]
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(PRELOADED)


def with_forks(forks):
    """Variables with which `pretrain` and `python` are those of the `forks` fixture."""
    return {"PATH": f"{forks}{os.pathsep}{ENV['PATH']}"}


def hook(name):
    return [f"{HERE / 'mishaps.py'}:{name}"]


class Started:
    """A command in a session of its own, as a terminal would start it, with its output in files.

    A forked one is `pretrain`, or whatever `main` does.
    """

    def __init__(self, folder, words, env=None, forked=True, main=cli.main):
        folder.mkdir(parents=True, exist_ok=True)
        number = len(list(folder.glob("*.stderr")))
        self.files = [folder / f"{number}.{stream}" for stream in ("stdout", "stderr")]
        words, env = [str(word) for word in words], os.environ | ENV | (env or {})
        with self.files[0].open("w") as stdout, self.files[1].open("w") as stderr:
            if forked:
                self.process = FORKS.Process(target=_in_fork, args=(main, folder, words, env, self.files))
                self.process.start()
            else:
                streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
                self.process = subprocess.Popen(words, env=env, cwd=folder, start_new_session=True, **streams)
        self.pid = self.process.pid

    def poll(self):
        return self.process.poll() if isinstance(self.process, subprocess.Popen) else self.process.exitcode

    def wait(self):
        if not wait_until(lambda: self.poll() is not None, PATIENCE_S):
            for process in [*self.children(), psutil.Process(self.pid)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            raise AssertionError(f"it hangs:\n{self.stderr}")
        return self.poll()

    def children(self):
        return psutil.Process(self.pid).children(recursive=True)

    @property
    def stdout(self):
        return self.files[0].read_text()

    @property
    def stderr(self):
        return self.files[1].read_text()


def ranks(folder, words, count=2, env=None, main=cli.main):
    """As a launcher that does nothing but start them, the way srun does. `{rank}` in the folder is filled in."""
    rendezvous = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [
        Started(Path(str(folder).format(rank=rank)), words, rendezvous | {"RANK": str(rank)} | (env or {}), main=main)
        for rank in range(count)
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def _in_fork(main, folder, words, env, files):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, file in enumerate(files, start=1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = ["pretrain", *words]
    main()

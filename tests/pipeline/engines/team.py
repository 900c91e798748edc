"""Real processes, started once with a launcher's variables, that run whatever function a test hands them."""

import os
import sys
import time
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import wait

from data_prep.common.errors import UserError
from pipeline.launch.ranks import Place
from tests.pipeline.launch.real import PATIENCE_S, Started, free_port


class Team:
    def __init__(self, size, folders):
        self.size = size
        self.folders = folders
        self.workers = {}  # by their connections

    def __call__(self, function, *args, **kwargs):
        """Every rank's result. A refusal comes back as the UserError itself."""
        if not self.workers:
            self._launch()
        self.printed = [(worker, len(worker.stdout), len(worker.stderr)) for worker in self.workers.values()]
        try:
            for connection in self.workers:
                connection.send((function, args, kwargs))
            return self._answers()
        except (EOFError, OSError):
            self.close()  # the next test gets a new team
            raise AssertionError(f"The workers died or hung:\n{self.stderr()[-6000:]}") from None

    def stdout(self):
        """What the latest function printed."""
        return "".join(worker.stdout[start:] for worker, start, _ in self.printed)

    def stderr(self):
        return "".join(worker.stderr[start:] for worker, _, start in self.printed)

    def close(self):
        for connection, worker in self.workers.items():
            worker.process.kill()
            worker.process.join()
            connection.close()
        self.workers = {}

    def _launch(self):
        folder = self.folders.mktemp("team")
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "CUDA_VISIBLE_DEVICES": ""}
        for rank in range(self.size):
            place = Place(rank, self.size, rank, self.size)
            ours, theirs = Pipe()
            with theirs:
                self.workers[ours] = Started(folder, [], env | place.variables(), main=partial(_serve, theirs))

    def _answers(self):
        answers = {}
        deadline = time.monotonic() + PATIENCE_S
        while pending := self.workers.keys() - answers.keys():
            if not (ready := wait(pending, deadline - time.monotonic())):
                raise TimeoutError
            answers |= {connection: connection.recv() for connection in ready}
        return [answers[connection] for connection in self.workers]


def _serve(connection):
    with suppress(EOFError):
        while True:
            function, args, kwargs = connection.recv()
            result = _outcome(partial(function, *args, **kwargs))
            sys.stdout.flush()
            connection.send(result)
    os._exit(0)  # the tests have ended


def _outcome(work):
    try:
        return work()
    except UserError as error:
        return error
    except BaseException:
        traceback.print_exc()
        os._exit(1)

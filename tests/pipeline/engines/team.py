"""Real processes under torchrun, launched once, that run whatever function a test hands them."""

import itertools
import os
import pickle
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

from data_prep.errors import UserError

ROOT = Path(__file__).parents[3]
PATIENCE_S = 300


class Team:
    def __init__(self, size, folders):
        self.size, self.folders, self.process = size, folders, None

    def __call__(self, function, *args, **kwargs):
        """Every rank's result. A refusal comes back as the UserError itself."""
        order = pickle.dumps((function, args, kwargs))
        if not self.process:
            self._launch()
        job, self.printed = self.folder / str(next(self.numbers)), (self.folder / "stdout").stat().st_size
        _post(job, order)
        answers, deadline = [job.with_suffix(f".{rank}") for rank in range(self.size)], time.monotonic() + PATIENCE_S
        while not all(answer.exists() for answer in answers):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.close()  # the next test gets a new team
                raise AssertionError(f"The workers died or hung:\n{(self.folder / 'stderr').read_text()[-6000:]}")
            time.sleep(0.02)
        return [pickle.loads(answer.read_bytes()) for answer in answers]

    def stdout(self):
        """What the latest function printed."""
        return (self.folder / "stdout").read_bytes()[self.printed :].decode()

    def close(self):
        if self.process:
            self.process.terminate()  # torchrun ends its workers
            self.process.wait()
            self.process = None

    def _launch(self):
        self.folder, self.numbers = self.folders.mktemp("team"), itertools.count()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={self.size}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", __name__, self.folder]
        env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "2"}
        with (self.folder / "stdout").open("w") as out, (self.folder / "stderr").open("w") as err:
            self.process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=out, stderr=err)


def _post(path, content):
    draft = path.with_name(path.name + "-draft")
    draft.write_bytes(content)
    draft.rename(path)


def _serve(folder):
    launcher = os.getppid()
    for number in itertools.count():
        while not (job := folder / str(number)).exists():
            if os.getppid() != launcher:
                return
            time.sleep(0.02)
        try:
            function, args, kwargs = pickle.loads(job.read_bytes())
            result = function(*args, **kwargs)
        except UserError as error:
            result = error
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        _post(job.with_suffix(f".{os.environ['RANK']}"), pickle.dumps(result))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))

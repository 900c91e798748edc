"""A real two-node SLURM on loopback. Use it with `from tests.slurm_cluster import slurm_cluster  # noqa: F401`."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "sinfo", "squeue", "scancel", "scontrol")
NODES = ("n1", "n2")
NODE_SIZE = "CPUs=2 RealMemory=8192"


@pytest.fixture(scope="module")
def slurm_cluster():
    """The environment in which `sbatch` and the other commands reach this cluster, and no other."""
    missing = [program for program in PROGRAMS if not shutil.which(program)]
    if missing or os.geteuid() != 0:
        reason = f"SLURM is not installed (no {', '.join(missing)})" if missing else "a local SLURM needs root"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    # Not tmp_path: munged wants every folder above its socket to be open to all, and a short path.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name, ExitStack() as daemons:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(_config(folder))
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(128))
        env = {key: value for key, value in os.environ.items() if not key.startswith(("SLURM_", "SBATCH_"))}
        env["SLURM_CONF"] = str(folder / "slurm.conf")

        def start(label, *command):
            daemons.enter_context(_daemon(command, env, folder / f"{label}.log"))

        def logs():
            return "\n".join(f"{path.name}:\n{path.read_text()[-2000:]}" for path in folder.glob("*.log"))

        files = {"key-file": "key", "socket": "munge.socket", "pid-file": "munged.pid", "seed-file": "seed"}
        start("munged", "munged", "--foreground", *(f"--{flag}={folder / file}" for flag, file in files.items()))
        assert wait_until((folder / "munge.socket").exists), logs()
        start("controller", "slurmctld", "-D", "-c")
        for node in NODES:
            start(node, "slurmd", "-D", "-N", node)
        assert wait_until(lambda: _output(env, "sinfo", "-h", "-t", "idle", "-o", "%D") == str(len(NODES))), logs()
        yield env
        _output(env, "scancel", "--partition=debug")
        wait_until(lambda: not _output(env, "squeue", "-h"))


def wait_until(condition, seconds=60):
    """Whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    pause = 0.02
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(1.2 * pause, 0.4)
    return True


def _output(env, *command):
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60).stdout.strip()


@contextmanager
def _daemon(command, env, log):
    with log.open("w") as file:
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        yield
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()


def _free_ports(count):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def _config(folder):
    controller_port, *node_ports = _free_ports(1 + len(NODES))
    for name in ("state", *NODES):
        (folder / name).mkdir()
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}(127.0.0.1)",
        "SlurmctldPort": controller_port,
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",  # listen on loopback only
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=10",  # a requeued job waits for this long
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        # What works in a container: no cgroups, accounting or mail.
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "SlurmdParameters": "config_overrides",  # believe NODE_SIZE
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "ReturnToService": 2,
        "KillWait": 10,
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    for node, port in zip(NODES, node_ports, strict=True):
        lines.append(f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} {NODE_SIZE}")
    lines.append(f"PartitionName=debug Nodes={','.join(NODES)} Default=YES MaxTime=INFINITE State=UP")
    return "\n".join(lines) + "\n"

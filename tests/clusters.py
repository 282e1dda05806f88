"""Real launchers for tests, and a throw-away Slurm of two nodes in a network namespace of its own."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from jobs import PYTHON, Job

SLURM_CONF = """
ClusterName=torchere
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=6821 CPUs=4
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=6822 CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


def require(condition, reason):
    """CI sets TORCHERE_REQUIRE_LAUNCHERS, so that these tests cannot go unnoticed there."""
    if not condition:
        (pytest.fail if os.environ.get("TORCHERE_REQUIRE_LAUNCHERS") else pytest.skip)(reason)


def require_programs(package, *names):
    require(all(map(shutil.which, names)), f"needs {', '.join(names)} (Debian: {package})")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(*options, port=None):
    meeting = ("--master-addr=127.0.0.1", f"--master-port={port or free_port()}")
    return PYTHON, "-m", "torch.distributed.run", *meeting, "--monitor-interval=0.1", *options, "--no-python"


class Slurm:
    """``slurm("srun", ...)`` is that command as it must be run to reach this cluster."""

    def __init__(self, namespace, conf):
        # The nodes' names do not resolve.
        self._prefix = ("nsenter", f"--net={namespace}", "env", f"SLURM_CONF={conf}", "MASTER_ADDR=127.0.0.1")

    def __call__(self, *command):
        return (*self._prefix, *command)

    def ask(self, *command):
        return subprocess.run(self(*command), capture_output=True, text=True, timeout=60).stdout.strip()

    def is_idle(self):
        return self.ask("sinfo", "--noheader", "--states=idle", "-o%D") == "2" and not self.ask("squeue", "--noheader")


@contextmanager
def two_node_slurm():
    require_programs("slurm-wlm munge iproute2", "slurmctld", "slurmd", "srun", "munged", "ip")
    can_isolate = os.geteuid() == 0 and subprocess.run(["unshare", "--net", "true"]).returncode == 0
    require(can_isolate, "a Slurm of our own needs root and a network namespace")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        folder.chmod(0o755)
        for node in ("n1", "n2"):
            (folder / node).mkdir()
        (folder / "slurm.conf").write_text(SLURM_CONF.format(host=socket.gethostname().split(".")[0], folder=folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))

        # getaddrinfo finds nothing for Slurm unless some address other than 127.0.0.1 is configured.
        network = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && echo up && exec sleep infinity"
        holder = stack.enter_context(Job("unshare", "--net", "sh", "-c", network))
        holder.wait_until(lambda: "up" in holder.output)
        slurm = Slurm(f"/proc/{holder.process.pid}/ns/net", folder / "slurm.conf")

        files = (f"--{name}={folder}/munge.{name.removesuffix('-file')}" for name in ("socket", "key-file", "pid-file"))
        munge = stack.enter_context(Job(*slurm("munged", "--foreground", f"--seed-file={folder}/seed", *files)))
        munge.wait_until((folder / "munge.socket").exists)
        commands = (("slurmctld", "-Dc"), ("slurmd", "-DN", "n1"), ("slurmd", "-DN", "n2"))
        controller, *_ = [stack.enter_context(Job(*slurm(*daemon))) for daemon in commands]
        controller.wait_until(slurm.is_idle, timeout=30)
        try:
            yield slurm
        finally:  # Jobs first, or their step daemons would linger.
            slurm.ask("scancel", "--partition=all")
            controller.wait_until(slurm.is_idle)

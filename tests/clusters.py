"""Real launchers for tests, two hosts in namespaces of their own, and a throw-away Slurm on those."""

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
SlurmctldHost=node0(192.0.2.1)
SlurmUser=root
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
NodeName=node0 NodeAddr=192.0.2.1 CPUs=4
NodeName=node1 NodeAddr=192.0.2.2 CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


def require(condition, reason):
    """CI sets TORCHERE_REQUIRE_LAUNCHERS, so that these tests cannot go unnoticed there."""
    if not condition:
        (pytest.fail if os.environ.get("TORCHERE_REQUIRE_LAUNCHERS") else pytest.skip)(reason)


def require_programs(package, *names):
    require(all(map(shutil.which, names)), f"needs {', '.join(names)} (Debian: {package})")


def require_namespaces(*kinds):
    can_isolate = os.geteuid() == 0 and subprocess.run(["unshare", *kinds, "true"]).returncode == 0
    require(can_isolate, f"needs root and `unshare {' '.join(kinds)}`")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(*options, port=None, address="127.0.0.1"):
    meeting = (f"--master-addr={address}", f"--master-port={port or free_port()}")
    return PYTHON, "-m", "torch.distributed.run", *meeting, "--monitor-interval=0.1", *options, "--no-python"


class Slurm:
    """``slurm("srun", ...)`` is that command as it must be run to reach this cluster."""

    def __init__(self, host, conf):
        self._host, self._conf = host, conf

    def __call__(self, *command):
        return self._host(f"SLURM_CONF={self._conf}", *command)

    def ask(self, *command):
        return subprocess.run(self(*command), capture_output=True, text=True, timeout=60).stdout.strip()

    def is_idle(self):
        return self.ask("sinfo", "--noheader", "--states=idle", "-o%D") == "2" and not self.ask("squeue", "--noheader")


@contextmanager
def two_node_slurm():
    require_programs("slurm-wlm munge iproute2", "slurmctld", "slurmd", "srun", "munged", "ip")
    with ExitStack() as stack:
        hosts = stack.enter_context(two_hosts())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        folder.chmod(0o755)
        for node in ("node0", "node1"):
            (folder / node).mkdir()
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        slurm, on_node1 = (Slurm(host, folder / "slurm.conf") for host in hosts)

        files = (f"--{name}={folder}/munge.{name.removesuffix('-file')}" for name in ("socket", "key-file", "pid-file"))
        munge = stack.enter_context(Job(*slurm("munged", "--foreground", f"--seed-file={folder}/seed", *files)))
        munge.wait_until((folder / "munge.socket").exists)
        daemons = (slurm("slurmctld", "-Dc"), slurm("slurmd", "-DN", "node0"), on_node1("slurmd", "-DN", "node1"))
        controller, *_ = [stack.enter_context(Job(*daemon)) for daemon in daemons]
        controller.wait_until(slurm.is_idle, timeout=30)
        try:
            yield slurm
        finally:  # Jobs first, or their step daemons would linger.
            slurm.ask("scancel", "--partition=all")
            controller.wait_until(slurm.is_idle)


class Host:
    """``host("ip", ...)`` is that command as it must be run on this host, where no interface is chosen for gloo."""

    def __init__(self, pid):
        self.pid = pid

    def __call__(self, *command):
        enter = ("nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", f"--wd={Path.cwd()}")
        return (*enter, "env", "-u", "GLOO_SOCKET_IFNAME", *command)

    def configure(self, *lines):
        subprocess.run(self("ip", "-batch", "-"), input="\n".join(lines) + "\n", text=True, check=True)


@contextmanager
def two_hosts():
    """node0 and node1, joined by the interfaces link0 and link1. As on Debian, each one's own name means 127.0.1.1.

    Each also has an interface that leads nowhere. Names and /etc/hosts change only within their namespaces.
    """
    require_programs("iproute2 util-linux", "ip", "unshare", "nsenter")
    require_namespaces(*(kinds := ("--net", "--uts", "--mount")))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hosts")))
        hosts = []
        for me, other in ((0, 1), (1, 0)):
            names = folder / f"node{me}"
            names.write_text(f"127.0.0.1 localhost\n127.0.1.1 node{me}\n192.0.2.{other + 1} node{other}\n")
            boot = f"hostname node{me} && mount --bind {names} /etc/hosts && echo booted && exec sleep infinity"
            holder = stack.enter_context(Job("unshare", *kinds, "--propagation=private", "sh", "-c", boot))
            holder.wait_until(lambda holder=holder: "booted" in holder.output)
            hosts.append(host := Host(holder.process.pid))
            host.configure("link set lo up", "link add name unused type veth peer name nowhere", "link set unused up")
            host.configure(f"address add 198.51.100.{me + 1}/24 dev unused")
        hosts[0].configure(f"link add name link0 type veth peer name link1 netns {hosts[1].pid}")
        for me, host in enumerate(hosts):
            host.configure(f"address add 192.0.2.{me + 1}/24 dev link{me}", f"link set link{me} up")
        yield hosts

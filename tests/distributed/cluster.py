"""A Slurm cluster on this machine: a controller and three nodes, each in network, process and mount namespaces.

It has its own key and folders, reaches no other network, and ends with the tests.
"""

import os
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest

from tests.distributed.commands import started, wait_for

ADDRESSES = {"head": "10.77.0.9", "node1": "10.77.0.1", "node2": "10.77.0.2", "node3": "10.77.0.3"}
NODES = ("node1", "node2", "node3")  # A job takes two, and the third stands in for one that is lost.
# The GPUs are stand-ins, which Slurm hands out as it would real ones. WaitTime is what some sites set.
SLURM_CONF = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=1
SlurmdTimeout=20
ReturnToService=2
WaitTime=1
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
GresTypes=gpu
NodeName=node[1-3] CPUs=8 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


def require(*programs):
    if not os.environ.get("TOPK_TEST_CLUSTER"):
        pytest.skip("set TOPK_TEST_CLUSTER=1 to make network namespaces and start Slurm")
    if os.geteuid() or not all(map(shutil.which, programs)):
        pytest.skip(f"needs root, and {', '.join(programs)}")


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


@contextmanager
def namespace(role):
    ip(f"netns add {(name := f'topk-{os.getpid()}-{role}')}")
    try:
        ip(f"-n {name} link set lo up")
        yield name
    finally:
        ip(f"netns delete {name}")


def inside(name):
    # Not `ip netns exec`, which mounts a new /sys, where slurmd finds no control groups.
    return ["nsenter", f"--net=/var/run/netns/{name}"]


class Slurm:
    """Calling it runs a command on the controller's host, and returns the output."""

    def __init__(self, folder, stack):
        self.folder, self.daemons = folder, {}
        self.networks = {host: stack.enter_context(namespace(host)) for host in ADDRESSES}
        self.prefix = self._on("head")
        stack.callback(lambda: [daemon.close() for daemon in self.daemons.values()])
        self._wire()
        folder.chmod(0o755)
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{a} {h}\n" for h, a in ADDRESSES.items()))
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        for number in range(2):
            (folder / f"gpu{number}").symlink_to(os.devnull)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))

    def _wire(self):
        head = self.networks["head"]
        ip(f"-n {head} link add wire type bridge")
        for node in NODES:
            ip(f"-n {head} link add {node} type veth peer name wire netns {self.networks[node]}")
            ip(f"-n {head} link set {node} master wire up")
        for host, network in self.networks.items():
            ip(f"-n {network} address add {ADDRESSES[host]}/24 dev wire")
            ip(f"-n {network} link set wire up")

    def _on(self, host, *more_namespaces):
        setup = f'hostname {host} && mount --bind {self.folder}/hosts /etc/hosts && "$@"'
        namespaces = [*inside(self.networks[host]), "unshare", "--uts", "--mount", *more_namespaces]
        return [*namespaces, "env", f"SLURM_CONF={self.folder}/slurm.conf", "sh", "-c", setup, "sh"]

    def _start(self, name, host, *command):
        # When the first process of such a namespace dies, so does every other in it.
        prefix = self._on(host, "--pid", "--fork", "--mount-proc")
        self.daemons[name] = ExitStack()
        self.daemons[name].enter_context(started([*prefix, *command], self.folder, f"{name}.log"))

    def start(self):
        files = (f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        self._start("munged", "head", "munged", "--foreground", f"--socket={self.folder}/munge.socket", *files)
        try:
            wait_for((self.folder / "munge.socket").exists, 30)
            self._start("slurmctld", "head", "slurmctld", "-D")
            for node in NODES:
                self.boot(node)
            self.wait_until_idle()
        except AssertionError:
            pytest.fail(self.logs())

    def wait_until_idle(self):
        wait_for(lambda: self("sinfo", "--noheader", "--format=%t") == "idle", 180)

    def logs(self):
        return "".join(log.read_text() for log in self.folder.glob("*.log"))

    def boot(self, node):
        ip(f"-n {self.networks['head']} link set {node} up")
        shutil.rmtree(spool := self.folder / f"spool-{node}", ignore_errors=True)
        spool.mkdir()
        self._start(node, node, "slurmd", "-D", "-b")

    def lose(self, node, *, silently):
        """Kill everything on the node. If `silently`, its cable goes first, so no peer hears of it."""
        if silently:
            ip(f"-n {self.networks['head']} link set {node} down")
        self.daemons[node].close()

    def __call__(self, *command, **options):
        return subprocess.run([*self.prefix, *command], capture_output=True, text=True, **options).stdout.strip()

    def job(self, number):
        return dict(word.split("=", 1) for word in self("scontrol", "show", "job", number).split() if "=" in word)

    def wait_until_done(self, number):
        wait_for(lambda: time.sleep(1) or not self("squeue", "--noheader", "--jobs", number))
        return self.job(number)

"""Jobs on a real Slurm, and across two network namespaces. They need root, and run only with TOPK_TEST_CLUSTER=1.

The daemons live in a network namespace of their own, with their own key and folders, and end with the tests.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.distributed.commands import QUICK, ROOT, TIMEOUT_SECONDS, TRAIN, finished, shard_files, started, wait_for

SHARDED = [*QUICK, "strategy=sharded"]
LONG = [
    *SHARDED, "trainer.max_epochs=30", "trainer.check_val_every_n_epoch=10", "checkpoint.every_n_steps=10",
    "checkpoint.patience=null",
]  # fmt: skip
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=1
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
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
    def __init__(self, prefix):
        self.prefix = prefix

    def __call__(self, *command, **options):
        return subprocess.run([*self.prefix, *command], capture_output=True, text=True, **options).stdout.strip()

    def job(self, number):
        return dict(word.split("=", 1) for word in self("scontrol", "show", "job", number).split() if "=" in word)

    def wait_until_done(self, number):
        wait_for(lambda: not self("squeue", "--noheader", "--jobs", number))
        return self.job(number)


@pytest.fixture(scope="module")
def slurm():
    require("ip", "nsenter", "munged", "slurmctld", "slurmd")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        (folder / "spool").mkdir()
        name = stack.enter_context(namespace("slurm"))
        ip(f"-n {name} address add 127.0.0.2/8 dev lo")  # Or getaddrinfo finds no IPv4 here.
        (folder / "slurm.conf").write_text(SLURM_CONF.format(host=socket.gethostname().split(".")[0], folder=folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        client = Slurm([*inside(name), "env", f"SLURM_CONF={folder}/slurm.conf"])

        def start(*command):
            stack.enter_context(started([*client.prefix, *command], folder, f"{command[0]}.log"))

        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        try:
            wait_for((folder / "munge.socket").exists, 30)
            start("slurmctld", "-D")
            start("slurmd", "-D")
            wait_for(lambda: client("sinfo", "--noheader", "--format=%t") == "idle", 60)
        except AssertionError:
            pytest.fail("".join(log.read_text() for log in folder.glob("*.log")))
        yield client
        client("scancel", "--partition=all")
        wait_for(lambda: not client("squeue", "--noheader"), 60)


def label_vectors(run):
    return {name: array.tobytes() for name, array in load_file(run / "model" / "labels.safetensors").items()}


def test_the_sbatch_script_requeues_after_a_warning_and_after_a_preemption(slurm, tmp_path):
    options = ["--parsable", "--ntasks-per-node=2", f"--export=ALL,PYTHON={sys.executable}"]
    job = slurm("sbatch", *options, ROOT / "scripts" / "train.sbatch", *LONG, cwd=tmp_path)
    run, log = tmp_path / "outputs" / f"slurm-{job}", tmp_path / f"slurm-{job}.out"

    def latest():
        return max(run.glob("checkpoints/step-*"), default=None)

    def wait_until(condition):
        wait_for(lambda: condition() or (log.exists() and "error: " in log.read_text() and not slurm("squeue", "-h")))
        assert condition(), log.read_text()

    wait_until(latest)
    slurm("scancel", "--batch", "--signal=USR1", job)  # What Slurm sends before the time limit.
    wait_until(lambda: "Resuming" in log.read_text())
    before = latest()
    wait_until(lambda: latest() != before)
    slurm("scontrol", "requeue", job)  # What a pre-emption does.
    state, output = slurm.wait_until_done(job), log.read_text()
    assert (state["JobState"], state["Restarts"]) == ("COMPLETED", "2"), output
    assert "SIGUSR1: saved step" in output and "SIGTERM: saved step" in output and "Traceback" not in output

    finished([*TRAIN, *LONG, "trainer.devices=2", "output_dir=unbroken"], tmp_path)
    assert label_vectors(run) == label_vectors(tmp_path / "unbroken")


def test_srun_with_a_wrong_world_size_says_so_once(slurm, tmp_path):
    with started([*slurm.prefix, "srun", "--kill-on-bad-exit", "--ntasks=2", *TRAIN], tmp_path) as srun:
        assert srun.wait(TIMEOUT_SECONDS) != 0
    assert (tmp_path / "log").read_text().count("but srun has started 2 on 1 node(s)") == 1


def test_a_submitit_trial_on_two_tasks_is_requeued(slurm, tmp_path):
    sweep = [*TRAIN, "-m", "hydra/launcher=slurm", *LONG, "trainer.devices=2", "resume=auto"]
    with started([*slurm.prefix, *sweep], tmp_path) as submitter:
        wait_for(lambda: list(tmp_path.glob("outputs/*/0/checkpoints/step-*")) or submitter.poll() is not None)
        slurm("scancel", "--signal=USR2", job := slurm("squeue", "--noheader", "--format=%A"))
        assert submitter.wait(TIMEOUT_SECONDS) == 0, (tmp_path / "log").read_text()
    assert slurm.wait_until_done(job)["Restarts"] == "1"
    (metrics,) = tmp_path.glob("outputs/*/0/metrics.json")
    assert json.loads(metrics.read_text())["train/steps"] == 210 and len(shard_files(metrics.parent)) == 2


def test_two_nodes_fail_together_and_resume_together(tmp_path):
    require("ip", "nsenter")
    with namespace("a") as first, namespace("b") as second:
        ip(f"-n {first} link add wire type veth peer name wire netns {second}")
        for number, name in enumerate((first, second), 1):
            ip(f"-n {name} address add 10.77.0.{number}/24 dev wire")
            ip(f"-n {name} link set wire up")

        def node(rank):
            torchrun = [
                "torchrun",
                "--nnodes=2",
                f"--node-rank={rank}",
                "--master-addr=10.77.0.1",
                "--master-port=29500",
            ]
            job = ["-m", "topk_train", *LONG, "trainer.num_nodes=2", "output_dir=run", "resume=auto"]
            command = [*inside((first, second)[rank]), *torchrun, *job]
            return started(command, tmp_path, f"node{rank}", GLOO_SOCKET_IFNAME="wire")

        with node(0) as survivor, node(1) as doomed:
            wait_for(lambda: list(tmp_path.glob("run/checkpoints/step-*")) or doomed.poll() is not None)
            os.kill(int(Path(f"/proc/{doomed.pid}/task/{doomed.pid}/children").read_text()), 9)
            assert survivor.wait(TIMEOUT_SECONDS) != 0
        assert "error: rank 0 has no contact with another rank" in (tmp_path / "node0").read_text()

        with node(0) as one, node(1) as other:
            assert [one.wait(TIMEOUT_SECONDS), other.wait(TIMEOUT_SECONDS)] == [0, 0], (tmp_path / "node0").read_text()
    assert "Resuming" in (tmp_path / "node0").read_text()
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["train/steps"] == 210
    assert shard_files(tmp_path / "run") == ["labels-0-25.safetensors", "labels-25-50.safetensors"]

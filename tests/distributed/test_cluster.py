"""Jobs on a real Slurm and under torchrun, across two nodes. They need root, and run only with TOPK_TEST_CLUSTER=1."""

import json
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.distributed.cluster import Slurm, inside, ip, namespace, require
from tests.distributed.commands import QUICK, ROOT, TIMEOUT_SECONDS, TRAIN, finished, shard_files, started, wait_for

SHARDED = [*QUICK, "strategy=sharded"]
LONG = [
    *SHARDED, "trainer.max_epochs=30", "trainer.check_val_every_n_epoch=10", "checkpoint.every_n_steps=10",
    "checkpoint.patience=null",
]  # fmt: skip
SCRIPT = ROOT / "scripts" / "train.sbatch"


@pytest.fixture(scope="module")
def slurm():
    require("ip", "nsenter", "unshare", "munged", "slurmctld", "slurmd")
    with ExitStack() as stack:
        cluster = Slurm(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        cluster.start()
        yield cluster


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    require()
    finished([*TRAIN, *LONG, "trainer.devices=2", "output_dir=run"], folder := tmp_path_factory.mktemp("unbroken"))
    return label_vectors(folder / "run")


class Job:
    """A run of the sbatch script."""

    def __init__(self, slurm, folder, *options):
        options = ["--parsable", "--cpus-per-task=1", f"--export=ALL,PYTHON={sys.executable}", *options]
        self.slurm, self.number = slurm, slurm("sbatch", *options, SCRIPT, *LONG, cwd=folder)
        self.run, self.log = folder / "outputs" / f"slurm-{self.number}", folder / f"slurm-{self.number}.out"

    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    def latest(self):
        return max(self.run.glob("checkpoints/step-*"), default=None)

    def wait_until(self, condition):
        wait_for(lambda: condition() or ("\nerror: " in self.output() and not self.slurm("squeue", "--noheader")))
        assert condition(), self.output() + self.slurm.logs()


def label_vectors(run):
    return {name: array.tobytes() for name, array in load_file(run / "model" / "labels.safetensors").items()}


def test_the_sbatch_script_requeues_after_a_warning_and_after_a_preemption(slurm, unbroken, tmp_path):
    job = Job(slurm, tmp_path, "--nodes=2")
    job.wait_until(job.latest)
    slurm("scancel", "--batch", "--signal=USR1", job.number)  # What Slurm sends before the time limit.
    job.wait_until(lambda: "Resuming" in job.output())
    before = job.latest()
    job.wait_until(lambda: job.latest() != before)
    slurm("scontrol", "requeue", job.number)  # What a pre-emption does.
    state, output = slurm.wait_until_done(job.number), job.output()
    assert (state["JobState"], state["Restarts"]) == ("COMPLETED", "2"), output
    assert "SIGUSR1: saved step" in output and "SIGTERM: saved step" in output and "Traceback" not in output
    assert output.count("Device: cpu, for the first of 2 ranks.") == 3 and label_vectors(job.run) == unbroken


@pytest.mark.parametrize("node, silently", [("node2", False), ("node2", True), ("node1", False)])
def test_a_job_that_loses_a_node_is_requeued_and_resumes(node, silently, slurm, unbroken, tmp_path):
    """node1 runs the script and rank 0."""
    job = Job(slurm, tmp_path, "--nodes=2")
    job.wait_until(job.latest)
    slurm.lose(node, silently=silently)
    try:
        assert not (job.run / "model").exists()
        state, output = slurm.wait_until_done(job.number), job.output()
    finally:
        slurm.boot(node)
        slurm.wait_until_idle()
    assert state["JobState"] == "COMPLETED" and "Resuming" in output and "Traceback" not in output, output
    assert state["Restarts"] == "1" and label_vectors(job.run) == unbroken


@pytest.mark.parametrize("gpus", ["--gpus-per-task=1", "--gpus-per-node=2"])
def test_each_task_sees_the_nodes_gpus_has_several_cpus_and_may_end_late(gpus, slurm, tmp_path):
    (python := tmp_path / "python").write_text(
        '#!/bin/sh\n[ "$SLURM_PROCID" = 0 ] && sleep 4\necho "GPUs $CUDA_VISIBLE_DEVICES threads $OMP_NUM_THREADS"\n'
    )
    python.chmod(0o755)
    options = ["--parsable", "--ntasks-per-node=2", gpus, f"--export=ALL,PYTHON={python}"]
    job = slurm("sbatch", *options, SCRIPT, cwd=tmp_path)
    assert slurm.wait_until_done(job)["JobState"] == "COMPLETED"
    assert (tmp_path / f"slurm-{job}.out").read_text() == "GPUs 0,1 threads 4\n" * 2


def test_a_job_with_gpus_does_not_train_on_the_cpu(slurm, tmp_path):
    with started([*slurm.prefix, "srun", "--gpus=1", *TRAIN], tmp_path) as srun:
        assert srun.wait(TIMEOUT_SECONDS) != 0
    assert "error: Slurm has given this job GPUs" in (tmp_path / "log").read_text()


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

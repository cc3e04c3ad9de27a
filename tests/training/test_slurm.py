"""launch/slurm.sh under a real Slurm of two nodes, in network namespaces. Debian's packages will do."""

import os
import shutil
import sys
from contextlib import ExitStack

import pytest
from network import two_hosts
from support import ROOT, Process, assert_same_run, saved_steps, start, to_argv, wait_until

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))),
    reason="needs Slurm: apt-get install slurmctld slurmd slurm-client munge",
)

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=5
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=node[0-1] CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Runs a Slurm command on the first node, and returns its output."""
    root = tmp_path_factory.mktemp("slurm")
    (root / "slurm.conf").write_text(CONFIGURATION.format(root=root))
    (root / "munge.key").write_bytes(os.urandom(64))
    (root / "munge.key").chmod(0o600)
    variables = {"SLURM_CONF": f"{root}/slurm.conf"}
    with two_hosts(root) as hosts, ExitStack() as daemons:

        def command(*words):
            settings = [
                f"SLURM_CONF={root}/slurm.conf",
                f"PYTHONPATH={ROOT}",
                "RANKS_PER_NODE=1",
                "OMP_NUM_THREADS=1",
            ]
            settings += [
                f"VIRTUAL_ENV={sys.prefix}",
                f"PATH={os.path.dirname(sys.executable)}:{os.environ['PATH']}",
            ]
            return hosts[0].run("env", "-C", ROOT, *settings, *words).strip()

        files = [f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munged = ["munged", "--foreground", "--force", f"--socket={root}/munge.socket", *files]
        daemons.enter_context(Process([*hosts[0].enter, *munged], root / "munged.log"))
        wait_until((root / "munge.socket").exists, "munged", 20)
        for host, daemon in ((hosts[0], "slurmctld"), (hosts[0], "slurmd"), (hosts[1], "slurmd")):
            daemons.enter_context(
                Process([*host.enter, daemon, "-D"], root / f"{daemon}-{host.name}.log", **variables)
            )
        wait_until(lambda: command("sinfo", "--noheader", "--format=%D %t") == "2 idle", "the nodes", 60)
        try:
            yield command
        finally:
            command("scancel", "--me", "--full", "--signal=KILL")


def submit(slurm, settings, log):
    log.touch()
    return slurm(
        "sbatch", "--parsable", "--nodes=2", f"--output={log}", "launch/slurm.sh", *to_argv(settings)
    )


def wait_for_its_end(slurm, job):
    wait_until(lambda: job not in slurm("squeue", "--noheader", "--format=%i").split(), "the job to end", 200)
    return slurm("scontrol", "show", "job", job)


def test_a_job_that_is_warned_of_its_end_saves_and_is_requeued_until_final_exists(slurm, base, tmp_path):
    settings, log = base | {"max_steps": 150, "eval_every": 75}, tmp_path / "log"
    start(2, settings | {"output_dir": tmp_path / "unbroken"}).succeed()
    job = submit(slurm, settings | {"output_dir": tmp_path / "out"}, log)
    wait_until(lambda: "step 3 |" in log.read_text(), "training")
    slurm("scancel", "--signal=USR1", job)  # as Slurm does before the time limit
    record = wait_for_its_end(slurm, job)
    assert "JobState=COMPLETED" in record, log.read_text()
    assert "Restarts=1" in record
    assert len(saved_steps(tmp_path / "out")) == 2
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, base, tmp_path):
    # The default model's step and save take seconds, so they cannot slip in ahead of a SIGKILL.
    slow = {"model_config": None, "global_batch_size": 40, "max_steps": 10**6, "output_dir": tmp_path / "out"}
    job = submit(slurm, base | slow, log := tmp_path / "log")
    wait_until(lambda: "step 1 |" in log.read_text(), "training")
    slurm("scancel", job)
    assert "JobState=CANCELLED" in wait_for_its_end(slurm, job)
    assert len(saved_steps(tmp_path / "out")) == 1, log.read_text()


def test_a_job_that_cannot_start_is_not_requeued(slurm, base, tmp_path, monkeypatch):
    monkeypatch.setenv("MAX_RESTARTS", "0")
    job = submit(slurm, base | {"lr": 0, "output_dir": tmp_path / "out"}, log := tmp_path / "log")
    assert "JobState=FAILED" in wait_for_its_end(slurm, job)
    assert "--lr: must be a number above 0" in log.read_text()

"""Two nodes, as two torchrun agents in network namespaces, started by launch/many_nodes.sh."""

import json
import os
import signal
import sys
import time
from contextlib import ExitStack

import pytest
from network import two_hosts
from support import (
    ROOT,
    Process,
    assert_same_run,
    column,
    saved_steps,
    start,
    to_argv,
    wait_until,
)

from benchmarks.harness import children, is_alive


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as pair:
        yield pair


@pytest.fixture
def launch(hosts, tmp_path):
    """Starts each node with its settings."""
    with ExitStack() as stack:

        def start_node(host, settings, **variables):
            command = [*host.enter, ROOT / "launch" / "many_nodes.sh", *to_argv(settings)]
            log = tmp_path / f"{host.name}.{time.monotonic_ns()}.log"
            return stack.enter_context(Process(command, log, NODES="2", HEAD="node0", **variables))

        def start_nodes(ranks_per_node, *settings, restarts=0):
            variables = {"RANKS_PER_NODE": str(ranks_per_node), "MAX_RESTARTS": str(restarts)}
            return [start_node(host, own, **variables) for host, own in zip(hosts, settings, strict=True)]

        yield start_nodes


@pytest.mark.timeout(600)
def test_two_nodes_of_two_equal_one_of_four_though_one_is_cut_off_on_the_way(base, hosts, launch, tmp_path):
    settings = base | {"max_steps": 60, "save_every": 5, "eval_every": 30}
    start(4, settings | {"output_dir": tmp_path / "one-node"}).succeed()

    settings["output_dir"] = tmp_path / "two-nodes"
    jobs = launch(2, *[settings | {"rank_timeout": 20}] * 2)
    jobs[0].wait_for("step 7 |")
    ranks = [pid for job in jobs for pid in job.descendants()]
    hosts[1].set_cable("down")
    assert "rank 2, 3 died, froze or was cut off" in jobs[0].fail(90)
    wait_until(lambda: not any(map(is_alive, ranks)), "the ranks of both nodes to end", 60)
    with jobs[1]:  # its torchrun has lost the head node, and stays until the kernel gives the connection up
        (message,) = jobs[1].errors
        assert "lost contact" in message
    assert 5 <= saved_steps(settings["output_dir"])[-1] < 60

    hosts[1].set_cable("up")
    outputs = [job.succeed() for job in launch(2, settings, settings)]
    assert ["resuming from" in output for output in outputs] == [True, False]
    assert_same_run(tmp_path / "two-nodes", tmp_path / "one-node")


def test_when_a_rank_dies_both_nodes_restart_theirs_and_the_run_goes_on(base, launch, tmp_path):
    settings = base | {"max_steps": 100, "save_every": 5, "eval_every": 100, "output_dir": tmp_path / "out"}
    head, other = launch(1, settings, settings, restarts=1)
    head.wait_for("step 7 |")
    os.kill(*children(other.popen.pid), signal.SIGKILL)
    assert "resuming from" in head.succeed()
    other.succeed()
    assert column(tmp_path / "out", "step") == [*range(1, 101), 100]  # the last is its validation


@pytest.mark.parametrize("script", ["one_node.sh", "many_nodes.sh"])
def test_a_launch_script_runs_the_module_that_is_named(chat, tmp_path, script):
    command = [ROOT / "launch" / script, *to_argv(chat | {"max_steps": 2, "output_dir": tmp_path / "out"})]
    variables = {"MODULE": "trainer.sft", "RANKS_PER_NODE": "1", "MAX_RESTARTS": "0"}
    variables |= {"NODES": "1", "HEAD": "localhost", "PORT": "0", "VIRTUAL_ENV": sys.prefix}
    variables["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    Process(command, tmp_path / "log", **variables).succeed()
    assert json.loads((tmp_path / "out" / "run.json").read_text())["settings"]["task"] == "sft"


def test_nodes_with_different_settings_are_refused(base, launch, tmp_path):
    settings = base | {"output_dir": tmp_path / "out"}
    for job in launch(1, settings, settings | {"lr": 0.1}):
        assert "rank 1 and rank 0 differ in lr" in job.fail()


def test_a_folder_that_the_nodes_do_not_share_is_refused(base, hosts, launch, tmp_path):
    (tmp_path / "local").mkdir()
    hosts[1].run("mount", "-t", "tmpfs", "none", tmp_path / "local")
    for job in launch(1, *[base | {"output_dir": tmp_path / "local" / "out", "rank_timeout": 15}] * 2):
        assert "a file system that all nodes share" in job.fail()

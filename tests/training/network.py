"""Two hosts on this machine: network namespaces with names, joined by a cable that can be pulled."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

ADDRESSES = {"node0": "10.77.0.1", "node1": "10.77.0.2"}


class Host:
    """Its namespaces last as long as the process that holds them, so nothing is left behind."""

    def __init__(self, name, pid):
        self.name, self.pid = name, pid
        self.enter = ["nsenter", "--target", str(pid), "--net", "--uts", "--mount", f"--wd={os.getcwd()}"]

    def run(self, *command):
        return subprocess.run(
            [*self.enter, *map(str, command)], check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def set_cable(self, state):
        self.run("ip", "link", "set", "cable", state)


@contextmanager
def two_hosts(folder):
    if os.geteuid() or not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs root, unshare, nsenter and ip, to make network namespaces")
    names = {"localhost": "127.0.0.1"} | ADDRESSES
    (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
    with ExitStack() as stack:
        hosts = []
        for name in ADDRESSES:
            script = f"hostname {name} && mount --bind {folder}/hosts /etc/hosts && echo ready && exec cat"
            command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", script]
            holder = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            if not holder.stdout.readline():
                pytest.skip("may not make namespaces here")
            hosts.append(Host(name, holder.pid))
        hosts[0].run(*f"ip link add cable type veth peer name cable netns {hosts[1].pid}".split())
        for host in hosts:
            host.run("ip", "address", "add", f"{ADDRESSES[host.name]}/24", "dev", "cable")
            host.run("ip", "link", "set", "lo", "up")
            host.set_cable("up")
        yield hosts

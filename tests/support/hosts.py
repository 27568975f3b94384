"""Puts a test's processes on several hosts."""

import contextlib
import ctypes
import os
import secrets
import subprocess
from dataclasses import dataclass

import pytest
import torch.distributed as dist

from support import ranks

# Hosts of unlike sizes, whose ranks do not follow each other. Smaller tests take the first few ranks.
NAMES = "abac"


@dataclass(frozen=True)
class Hosts:
    """Rank `r` is on host `names[r]`. With a `network`, each host is a network namespace of its own."""

    names: str
    link: str = "nccl"
    network: str | None = None

    def namespace(self, name):
        return f"{self.network}-{name}"

    def enter(self, rank):
        """Moves this process there. Returns where the group's store is, if not in a file."""
        if self.network is None:
            os.environ.update(
                TOKENYARD_HOST_ID=self.names[rank],
                TOKENYARD_LINK=self.link,
                # NCCL refuses two ranks of one host on one GPU.
                NCCL_HOSTID=f"rank-{rank}",
                NCCL_SOCKET_IFNAME="lo",
                NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME="lo",
                NVSHMEM_REMOTE_TRANSPORT="none",
            )
            return None
        with open(f"/run/netns/{self.namespace(self.names[rank])}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        return "tcp://10.0.0.1:29500"

    def cut(self, name):
        """Drops every packet to and from a host, and tells nobody."""
        _ip(f"-n {self.namespace('switch')} link set to-{name} nomaster")


def _ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


@contextlib.contextmanager
def namespaces(names):
    """Hosts that share no memory, on a switch that leads nowhere else."""
    hosts = Hosts(names, network=f"tokenyard-{secrets.token_hex(3)}")
    switch = hosts.namespace("switch")
    with contextlib.ExitStack() as stack:
        try:
            _ip(f"netns add {switch}")
        except (OSError, subprocess.CalledProcessError):
            if "TOKENYARD_TEST_NAMESPACES" in os.environ:
                raise
            pytest.skip("network namespaces need root and iproute2")
        stack.callback(_ip, f"netns delete {switch}")
        _ip(f"-n {switch} link add name bridge up type bridge")
        for number, name in enumerate(dict.fromkeys(names), 1):
            host = hosts.namespace(name)
            _ip(f"netns add {host}")
            stack.callback(_ip, f"netns delete {host}")
            _ip(f"-n {switch} link add to-{name} type veth peer name eth0 netns {host}")
            _ip(f"-n {switch} link set to-{name} master bridge up")
            _ip(f"-n {host} address add 10.0.0.{number}/24 dev eth0")
            _ip(f"-n {host} link set eth0 up")
            _ip(f"-n {host} link set lo up")
        yield hosts


class _Outcomes:
    def __init__(self):
        self.passed, self.failures = 0, []

    def pytest_runtest_logreport(self, report):
        self.passed += report.when == "call" and report.passed
        if report.failed:
            self.failures.append(f"{report.nodeid}\n{report.longreprtext}")


def _run_tests(group, link, arguments):
    # NVSHMEM serves one group in a process.
    sizes = range(group.size() if link == "nvshmem" else 2, group.size() + 1)
    ranks.spread_groups.update({size: dist.new_group(range(size)) for size in sizes})
    outcomes = _Outcomes()
    output = ["-q", "--durations=5"] if group.rank() == 0 else ["-p", "no:terminal"]
    status = pytest.main(
        [*output, "-p", "no:cacheprovider", "-m", "not one_host", *arguments], plugins=[outcomes]
    )
    return status, outcomes.passed, outcomes.failures


def assert_tests_pass(hosts, *arguments, at_least, seconds):
    """Runs other tests in a process for each rank, with their ranks spread over those processes."""
    outcomes = ranks.on_processes(
        len(hosts.names), _run_tests, hosts.link, arguments, hosts=hosts, seconds=seconds
    )
    for status, passed, failures in outcomes:
        assert not failures, "\n".join(failures)
        assert status == pytest.ExitCode.OK
        assert passed >= at_least

"""Seeded trials, in each of which a process is killed or stopped at a random moment.

A run starts six ranks, on one host or two, and loses four of them in turn. A stopped rank wakes once it is excluded.
"""

import functools
import os
import random
import signal
import tempfile
import threading
import time
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tokenyard as ty
from support.echo import EchoExperts
from support.hosts import Hosts
from support.plain import assert_same, expert_scales, scaled, small_batch
from support.ranks import device_windows_only, on_processes, shared_memory_files

SIZE, LOSSES, EXPERTS, ROUNDS_BETWEEN = 6, 4, 14, 4


@dataclass
class Loss:
    rank: int
    how: signal.Signals
    delay: float


class Run:
    def __init__(self, seed, device):
        chance = random.Random(seed)
        self.seed, self.device, self.timeout = seed, device, 1 if device == "cpu" else 2
        names = "".join(chance.sample("ab" + "".join(chance.choices("ab", k=SIZE - 2)), SIZE))
        self.hosts = Hosts(names, "nvshmem" if seed % 8 == 7 else "nccl") if seed % 2 else None
        self.captured = device == "cuda" and seed % 4 < 2
        # On one host, most runs are of a whole layer that is pipelined, and some of those over host windows.
        self.pipelined = not self.hosts and seed % 6 != 4
        self.environment = {"TOKENYARD_WAVES": "2"}
        if self.pipelined and seed % 12 == 2:
            self.environment["TOKENYARD_WINDOWS"] = "host"
        spare = chance.randrange(3)
        self.arguments = {
            "placement": ty.balance([chance.random() for _ in range(EXPERTS)], SIZE, spare=spare)
            if spare
            else None,
            "in_flight": chance.choice((1, 2)),
            "invariant": chance.random() < 0.3,
        }
        self.losses = [
            Loss(rank, chance.choice((signal.SIGKILL, signal.SIGSTOP)), chance.uniform(0, 0.05))
            for rank in chance.sample(range(SIZE), LOSSES)
        ]


class Rounds:
    """Round trips with new payloads, each checked against the placement that should be left."""

    def __init__(self, ex, run):
        self.ex, self.run, self.placement = ex, run, ex.placement
        self.batch = small_batch(24, EXPERTS, 3, 512, run.device)
        self.scales = expert_scales(ex.local_experts).to(run.device)
        self.experts = EchoExperts(ex.local_experts, 512, run.device) if run.pipelined else None
        self.graph = None

    def trip(self):
        if self.experts:
            return self.experts(self.ex, self.batch)
        got = self.ex.dispatch(*self.batch)
        rows = torch.arange(len(got.rows), dtype=torch.int32, device=self.run.device)
        group = torch.searchsorted(got.route.groups.starts, rows, right=True) - 1
        return self.ex.combine(got.rows, got.route, weights=got.weights * self.scales[group])

    def capture(self):
        self.graph = torch.cuda.CUDAGraph()
        # With the last graph gone, another thread frees what NCCL had kept for it.
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            self.out = self.trip()

    def play(self):
        if self.graph:
            torch._foreach_copy_(list(self.batch), list(small_batch(24, EXPERTS, 3, 512, self.run.device)))
            self.graph.replay()
        else:
            self.batch = small_batch(int(torch.randint(25, ())), EXPERTS, 3, 512, self.run.device)
            self.out = self.trip()
        self.ex.check()
        assert_same(self.out.cpu(), scaled(self.batch, self.placement))

    def until_timeout(self):
        try:
            while True:
                self.play()
        except ty.PeerTimeout as error:
            return error.ranks


def _strike(loss, note):
    note.write_text(f"{os.getpid()} {time.monotonic()}")
    os.kill(os.getpid(), loss.how)


def _windows():
    return Path("/proc/self/maps").read_text().count("memfd:tokenyard")


def _take_part(group, run, folder):
    """Returns the seconds that this rank took to name each lost one."""
    torch.manual_seed(run.seed * SIZE + group.rank())
    shape = {"num_experts": EXPERTS, "top_k": 3, "hidden": 512, "max_tokens": 24, "device": run.device}
    # So that every kernel is loaded before a deadline runs.
    Rounds(ty.Exchange(None, **shape), run).play()
    dist.barrier()
    ex = ty.Exchange(group, timeout=run.timeout, **shape, **run.arguments)
    rounds, seconds, crossed_hosts = Rounds(ex, run), [], True
    for loss in [*run.losses, None]:
        if run.captured and crossed_hosts:
            rounds.batch = small_batch(24, EXPERTS, 3, 512, run.device)
            rounds.capture()
        crossed_hosts = max(ex.hosts) > 0
        for _ in range(ROUNDS_BETWEEN):
            rounds.play()
        if loss is None:
            break
        note = Path(folder) / str(loss.rank)
        if ex.rank == loss.rank:
            # One more, so that the others are sure to complete those.
            rounds.play()
            threading.Timer(loss.delay, _strike, (loss, note)).start()
        blamed = rounds.until_timeout()
        assert blamed == [loss.rank], (ex.rank, ex.hosts, blamed, loss)
        if ex.rank == loss.rank:
            break
        pid, struck = note.read_text().split()
        seconds.append(time.monotonic() - float(struck))
        ex.exclude([loss.rank])
        rounds.placement[loss.rank] = []
        if run.device == "cpu":
            # And one that stands in for those of the lost ranks, and on one host the private state.
            assert _windows() == ex.hosts.count(ex.hosts[ex.rank]) + 1 + (max(ex.hosts) == 0)
        if loss.how == signal.SIGSTOP and ex.rank == ex.hosts.index(0):
            os.kill(int(pid), signal.SIGCONT)
    ex.close()
    assert not _windows()
    return seconds


def _run(seed, device):
    run = Run(seed, device)
    killed = [loss.rank for loss in run.losses if loss.how == signal.SIGKILL]
    with tempfile.TemporaryDirectory() as folder:
        try:
            taken = on_processes(
                SIZE,
                _take_part,
                run,
                folder,
                hosts=run.hosts,
                environment=run.environment,
                doomed=killed,
                seconds=100,
            )
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    return max(max(seconds, default=0) for seconds in taken) - run.timeout


@pytest.mark.timeout(3600)
@pytest.mark.alone
def test_survivors_name_the_lost_rank_in_time_and_go_on(device, request):
    seeds = range(-(-request.config.getoption("--trials") // LOSSES))
    before = shared_memory_files()
    with futures.ThreadPoolExecutor(3) as pool:
        late = list(pool.map(functools.partial(_run, device=device), seeds))
    print(
        f"{len(late) * LOSSES} trials. Past the timeout: {max(late[::2]):.2f} s on one host, {max(late):.2f} s at most"
    )
    assert max(late) < 2, late
    assert shared_memory_files() <= before


def _outlive_a_peer(group):
    batch = small_batch(24, EXPERTS, 3, 4096, "cuda")
    dist.barrier()
    ex = ty.Exchange(
        group, num_experts=EXPERTS, top_k=3, hidden=4096, max_tokens=65536, device="cuda", timeout=3
    )
    pending = ex.start_dispatch(*batch, max_tokens=24)
    torch.cuda.synchronize()
    dist.barrier()
    if ex.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(3)
    got = pending.finish()
    ex.check()
    tokens = torch.where(batch.ids == 0)[0].repeat(2)
    assert len(tokens)
    assert_same(got.rows[: len(tokens)], batch.x[tokens])
    free = torch.cuda.mem_get_info()[0]
    ex.exclude([1])
    return (torch.cuda.mem_get_info()[0] - free) / ex.window_bytes


@pytest.mark.gpu
@pytest.mark.alone
@device_windows_only
def test_dead_process_leaves_its_window_readable_until_it_is_excluded(device):
    assert on_processes(2, _outlive_a_peer, doomed=[1]) == [pytest.approx(1, abs=0.05)]

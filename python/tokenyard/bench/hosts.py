"""`tokenyard bench hosts`: a checked round trip across hosts, with its bytes, beside `all_to_all_single`.

Under `torchrun` it measures the cluster. On its own it starts two processes, which share a GPU and take each other
for hosts.
"""

import functools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import ProcessExitedException, spawn

import tokenyard as ty
from tokenyard.bench.measure import Work, capture, copy_speed, require_close
from tokenyard.bench.ranks import Case
from tokenyard.bench.results import Results, print_table
from tokenyard.exchange import Link
from tokenyard.group import default_experts
from tokenyard.models import MODELS

_MODEL = MODELS["deepseek-v3"]
_ROW_BYTES = 2 * _MODEL.hidden
_LARGE, _SMALL = 4096, 128
_ROUNDS = 5


class _Batch:
    """Expert `e` multiplies by `1 + e % 4`, but only where results are checked."""

    def __init__(self, tokens: int) -> None:
        scores, self.ids = torch.randn(tokens, _MODEL.experts, device="cuda").topk(_MODEL.top_k)
        self.weights = scores.softmax(-1)
        self.x = torch.randn(tokens, _MODEL.hidden, dtype=torch.bfloat16, device="cuda")
        size = dist.get_world_size()
        shares = [len(default_experts(_MODEL.experts, rank, size)) for rank in range(size)]
        self.owners = torch.arange(size).repeat_interleave(torch.tensor(shares)).cuda()

    def check(self, what: str, out: Tensor) -> None:
        factors = (self.weights * (1 + self.ids % 4)).sum(1, keepdim=True)
        require_close(what, out, self.x.float() * factors, 0.01)

    def crossings(self, hosts: list[int]) -> int:
        """Pairs of a token and another host that needs it."""
        of_slots = torch.tensor(hosts, device="cuda")[self.owners[self.ids]]
        return sum(int((of_slots == host).any(1).sum()) for host in set(hosts) - {hosts[dist.get_rank()]})


def _ours(ex: ty.Exchange, batch: _Batch, checked: bool = False) -> Tensor:
    got = ex.dispatch(batch.x, batch.ids, batch.weights)
    if checked:
        experts = torch.tensor(ex.local_experts, dtype=torch.int64, device="cuda")
        factors = (1 + experts % 4).repeat_interleave(got.route.groups.counts)
        got.rows[: len(factors)] *= factors[:, None]
    return ex.combine(got.rows, got.route, weights=got.weights)


def _all_to_all(batch: _Batch, checked: bool = False) -> Tensor:
    """One row per slot each way, with the permutes that group them by rank and then by expert."""

    def send(values: Tensor, out_sizes: list[int], in_sizes: list[int]) -> Tensor:
        arrived = values.new_empty(sum(in_sizes), *values.shape[1:])
        dist.all_to_all_single(arrived, values, in_sizes, out_sizes)
        return arrived

    experts, order = batch.ids.flatten().sort()
    counts = torch.bincount(batch.owners[experts], minlength=dist.get_world_size())
    ones = [1] * len(counts)
    sent, received = counts.tolist(), send(counts, ones, ones).tolist()
    local, by_expert = send(experts, sent, received).sort()
    rows = send(batch.x[order // _MODEL.top_k], sent, received)[by_expert]
    if checked:
        rows *= 1 + local[:, None] % 4
    back = send(rows[by_expert.argsort()], received, sent)[order.argsort()]
    return torch.bmm(batch.weights[:, None].to(back), back.view(*batch.ids.shape, -1))[:, 0]


def _microseconds(work: Work) -> float:
    """The median of the slowest rank's times."""
    times = []
    for _ in range(_ROUNDS):
        dist.barrier()
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        taken = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(taken, dist.ReduceOp.MAX)
        times.append(1e6 * float(taken))
    return statistics.median(times)


def _total(count: int) -> int:
    total = torch.tensor(count)
    dist.all_reduce(total)
    return int(total)


def _measure(results: Results, tokens: int, link: Link, captured: bool) -> float:
    batch = _Batch(tokens)
    what = f"{tokens} tokens over {link}{' in a graph' if captured else ''}"
    case = Case(tokens, _MODEL.hidden, _MODEL.experts, _MODEL.top_k)
    with case.make_exchange(dist.group.WORLD, link=link) as ex:
        if not any(ex.hosts):
            raise ValueError("all ranks are on one host. Start it on several, or without torchrun.")
        batch.check(what, _ours(ex, batch, checked=True))
        before = ex.network_bytes
        work = functools.partial(_ours, ex, batch)
        taken = _microseconds(capture(work).replay if captured else work)
        ex.check()
        sent = _total(ex.network_bytes - before) / _ROUNDS
        least = 2 * _ROW_BYTES * _total(batch.crossings(ex.hosts))
    results.times.append({"what": what, "microseconds": taken, "bytes_a_rank": sent / ex.size})
    # A captured NCCL transfer has a fixed size.
    if not (captured and link == "nccl"):
        results.judge(f"bytes over the least, {what}", sent / least, at_most=1.03)
    return taken


def _run_rank(output: Path) -> bool:
    torch.manual_seed(dist.get_rank())
    results = Results(torch.cuda.get_device_name(), copy_speed() if dist.get_rank() == 0 else 0.0)
    ours = _measure(results, _LARGE, "nccl", captured=False)
    batch = _Batch(_LARGE)
    batch.check("all_to_all_single", _all_to_all(batch, checked=True))
    theirs = _microseconds(lambda: _all_to_all(batch))
    results.times.append({"what": f"{_LARGE} tokens by all_to_all_single", "microseconds": theirs})
    results.judge(f"{_LARGE} tokens, speed over all_to_all_single", theirs / ours, at_least=2.0)
    _measure(results, _SMALL, "nccl", captured=True)
    if os.environ.get("TOKENYARD_LINK") == "nvshmem":
        _measure(results, _SMALL, "nvshmem", captured=True)
    if dist.get_rank() == 0:
        title = f"A round trip of DeepSeek-V3's rows in BF16, on {dist.get_world_size()} ranks."
        print_table(title, results.times)
        results.print_targets()
        output.mkdir(parents=True, exist_ok=True)
        results.write(output / "hosts.json")
    dist.destroy_process_group()
    return results.all_met


def _run_as_host(rank: int, folder: str, output: Path) -> None:
    os.environ.update(
        TOKENYARD_HOST_ID=str(rank),
        NCCL_HOSTID=f"host-{rank}",
        NCCL_SOCKET_IFNAME="lo",
        GLOO_SOCKET_IFNAME="lo",
        NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME="lo",
        NVSHMEM_REMOTE_TRANSPORT="none",
    )
    dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{folder}/store", rank=rank, world_size=2)
    sys.exit(0 if _run_rank(output) or rank > 0 else 1)


def run(output: Path) -> bool:
    if "RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("cpu:gloo,cuda:nccl")
        return _run_rank(output)
    print(
        "Two processes take turns on one GPU, and talk over loopback sockets. These times are not a cluster's."
    )
    with tempfile.TemporaryDirectory() as folder:
        try:
            spawn(_run_as_host, (folder, output), nprocs=2)
        except ProcessExitedException:
            return False
    return True

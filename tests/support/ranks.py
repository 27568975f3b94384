"""Runs a test's body on several ranks, as threads or as processes."""

import contextlib
import functools
import io
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from concurrent import futures
from pathlib import Path

import hypothesis
import pytest
import torch
import torch.distributed as dist

import tokenyard as ty
from tokenyard._threads import in_background
from tokenyard.group import as_rank_group

# If every test is run by several processes together: groups of the first few, by their size.
spread_groups = {}

# For every process that is a rank. With more hardware queues each, not all could start CUDA.
_FEW_QUEUES = {"CUDA_DEVICE_MAX_CONNECTIONS": "4"}

device_windows_only = pytest.mark.skipif(
    os.environ.get("TOKENYARD_WINDOWS") == "host", reason="it looks for the windows in the GPU's memory"
)


def _raise_first_cause(errors):
    """One rank's failure makes the others give up waiting, so its error is the one to show."""
    for error in sorted(
        errors, key=lambda error: isinstance(error, ty.PeerTimeout | threading.BrokenBarrierError)
    ):
        raise error


def _on_spread_processes(size, body):
    """Each process has made the same inputs. It runs one rank, and then gets all ranks' results."""
    if size not in spread_groups:
        if hypothesis.currently_in_test_context():
            hypothesis.reject()
        pytest.skip("there is no group of this size")
    outcome, seed = io.BytesIO(), torch.get_rng_state()
    if dist.get_rank() < size:
        try:
            torch.save(body(as_rank_group(spread_groups[size], 30)), outcome)
            outcome.seek(0)
        except (Exception, pytest.fail.Exception) as error:
            timed_out = isinstance(error, ty.PeerTimeout)
            outcome = error if timed_out else AssertionError(traceback.format_exc())
    torch.set_rng_state(seed)
    outcomes = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, outcome)
    _raise_first_cause(outcome for outcome in outcomes if isinstance(outcome, Exception))
    return [torch.load(outcome, weights_only=False) for outcome in outcomes[:size]]


def on_threads(size, device, body, own_streams=True, hosts=None):
    """Returns body(member) of each rank.

    On a GPU, a body must launch none of PyTorch's kernels while another rank's call may be waiting for it. The
    first launch of a kernel loads it, which waits for the device to go idle.
    """
    if spread_groups:
        return _on_spread_processes(size, body)
    on_gpu = device == "cuda"
    # compute-sanitizer runs one kernel at a time, which the default stream's order allows.
    own_streams = own_streams and "TOKENYARD_TEST_SERIAL" not in os.environ
    streams = [torch.cuda.Stream() if on_gpu and own_streams else None for _ in range(size)]

    def run(member):
        stream = torch.cuda.stream(streams[member.rank]) if on_gpu else contextlib.nullcontext()
        # Autograd would otherwise run every rank's backward pass on one thread.
        with stream, torch.autograd.set_multithreading_enabled(False):
            return body(member)

    if on_gpu:
        torch.cuda.synchronize()
    running = [in_background(functools.partial(run, member)) for member in ty.local_group(size, hosts=hosts)]
    futures.wait(running)
    if on_gpu:
        torch.cuda.synchronize()
    _raise_first_cause(filter(None, (rank.exception() for rank in running)))
    return [rank.result() for rank in running]


def on_exchanges(size, device, body, own_streams=True, hosts=None, **arguments):
    """Returns body(exchange) of each rank, and checks the exchange afterwards."""
    arguments.setdefault("timeout", 30.0 if device == "cpu" else 10.0)

    def run(member):
        with ty.Exchange(member, device=device, **arguments) as exchange:
            result = body(exchange)
            exchange.check()
        return result

    return on_threads(size, device, run, own_streams, hosts)


def _process_main(rank, size, folder, hosts, environment, body, args):
    # First, because a barrier initialises CUDA, which reads its variables only then.
    os.environ.update(_FEW_QUEUES | dict(environment))
    store = (hosts and hosts.enter(rank)) or f"file://{folder}/store"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
    dist.barrier()
    try:
        outcome = body(dist.group.WORLD, *args)
    except Exception as error:
        traceback.print_exc()
        outcome = error
    (Path(folder) / str(rank)).write_bytes(pickle.dumps(outcome))


def _raise_errors(outcomes):
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome


def on_processes(size, body, *args, hosts=None, environment=(), doomed=(), seconds=200):
    """Returns body(group, *args) of each rank that is not `doomed`. Those ranks must then exit cleanly."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch", "pytest", "hypothesis.strategies", "tokenyard.integrations.transformers"]
    )
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_process_main, args=(rank, size, folder, hosts, environment, body, args))
            for rank in range(size)
        ]
        survivors = [rank for rank in range(size) if rank not in doomed]
        deadline = time.monotonic() + seconds
        try:
            for process in processes:
                process.start()
            for rank in survivors:
                processes[rank].join(max(deadline - time.monotonic(), 0))
                if processes[rank].exitcode != 0:
                    _raise_errors(pickle.loads(path.read_bytes()) for path in Path(folder).glob("[0-9]*"))
                    raise AssertionError(f"rank {rank} ended with {processes[rank].exitcode}")
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        outcomes = [pickle.loads((Path(folder) / str(rank)).read_bytes()) for rank in survivors]
    _raise_errors(outcomes)
    return outcomes


def device_mesh(device, shape):
    """DTensor crashes on gloo with GPU tensors. NCCL takes ranks that share a GPU if they name other hosts."""
    from torch.distributed.device_mesh import init_device_mesh

    if device == "cpu":
        return init_device_mesh(device, shape)
    os.environ.update(NCCL_HOSTID=f"host-{dist.get_rank()}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(0)
    torch.cuda.init()
    return init_device_mesh(device, shape, backend_override=dict.fromkeys(range(len(shape)), "nccl"))


def shared_memory_files():
    """Without other software's: multiprocessing's semaphores, and what NVSHMEM leaves if it shares a GPU."""
    foreign = ("sem.mp-", "cuda.shm.", "mps_shm_")
    return {path for path in Path("/dev/shm").iterdir() if not path.name.startswith(foreign)}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(size, *command):
    """Returns what the ranks print. They must exit cleanly."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    result = subprocess.run(
        [*launch, "--nproc-per-node", str(size), *command], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout

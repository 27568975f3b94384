"""`tokenyard doctor`: checks the devices, the kernels and the links.

Under `torchrun` each process is a rank. On its own it makes a thread for each GPU, and at least two.
"""

import datetime
import functools
import os

import torch
import torch.distributed as dist

import tokenyard as ty
from tokenyard._threads import on_threads
from tokenyard.doctor import checks, summary
from tokenyard.doctor.checks import Findings


def _check_alone(choice: str, local_rank: int, found: Findings) -> torch.device | None:
    device = checks.find_device(choice, local_rank, found)
    if device is not None:
        checks.check_layer(device, found)
        checks.find_choices(device, found)
    return device


def _on_threads(choice: str, timeout: float) -> dict[int, Findings]:
    size = 2 if choice == "cpu" else max(torch.cuda.device_count(), 2)
    findings = {rank: Findings() for rank in range(size)}
    devices = [device for rank, found in findings.items() if (device := _check_alone(choice, rank, found))]
    if len(devices) == size:
        check = functools.partial(checks.check_round_trip, size, timeout)
        on_threads(check, ty.local_group(size), devices, findings.values())
    _print(findings)
    return findings


def _gather(found: Findings, group: dist.ProcessGroup) -> dict[int, Findings]:
    everyone = [found] * group.size()
    dist.all_gather_object(everyone, found, group)
    return dict(enumerate(everyone))


def _print(findings: dict[int, Findings]) -> None:
    heading = f"tokenyard {ty.__version__}, PyTorch {torch.__version__}"
    print(heading, *summary.lines(findings), sep="\n", flush=True)


def _on_processes(choice: str, timeout: float) -> dict[int, Findings]:
    """Rank 0 prints everyone's findings. A rank that loses the others prints its own."""
    rank, found = int(os.environ["RANK"]), Findings()
    device = _check_alone(choice, int(os.environ.get("LOCAL_RANK", rank)), found)
    try:
        # A rank that fails at once must outwait those that time out on it.
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=2 * timeout))
        world = dist.group.WORLD
        assert world is not None
        findings = _gather(found, world)
        if device is not None and all(other.kernels for other in findings.values()):
            checks.check_round_trip(world.size(), timeout, world, device, found)
            findings = _gather(found, world)
        if rank == 0:
            _print(findings)
        # torchrun ends every rank as soon as one exits with a failure.
        dist.barrier()
        dist.destroy_process_group()
    except (RuntimeError, ValueError) as error:
        remedy = (
            "Check that every rank has started, is still alive and can reach MASTER_ADDR. "
            "GLOO_SOCKET_IFNAME chooses the interface."
        )
        found.problems.append((f"The ranks could not reach each other. {error}", remedy))
        findings = {rank: found}
        _print(findings)
    return findings


def run(device: str, timeout: float) -> bool:
    """Prints what it finds, and returns whether all is well."""
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    findings = (_on_processes if launched else _on_threads)(device, timeout)
    return not any(found.problems for found in findings.values())

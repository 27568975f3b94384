"""`tokenyard doctor`: checks the devices, the kernels and the links.

Under `torchrun` or `srun` each process is a rank. On its own it makes a thread for each GPU, and at least two.
"""

import datetime
import functools
import os

import torch
import torch.distributed as dist

import tokenyard as ty
from tokenyard._threads import on_threads
from tokenyard.doctor import checks, launch, summary
from tokenyard.doctor.checks import Findings
from tokenyard.doctor.cluster import Cluster, Options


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


def _text(findings: dict[int, Findings]) -> str:
    return "\n".join([f"tokenyard {ty.__version__}, PyTorch {torch.__version__}", *summary.lines(findings)])


def _print(findings: dict[int, Findings], cluster: Options | None = None) -> None:
    print(_text(findings), flush=True)
    if cluster and 0 in findings:
        cluster.report.write_text(_text(findings) + "\n")
        print(f"\nThe report is in {cluster.report}.", flush=True)


def _run_paths(
    options: Options, world: dist.ProcessGroup, device: torch.device, timeout: float, found: Findings
) -> dict[int, Findings]:
    """The report is written before each path too, since a library that fails may end the process."""
    findings = _gather(found, world)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    cluster = Cluster(world, device, timeout, findings | {world.rank(): found})
    workloads = cluster.workloads(options.tokens)
    for path in options.paths:
        if world.rank() == 0:
            print(f"Checking the path {path}.", flush=True)
            so_far = _text(findings).removesuffix(summary.ALL_IS_WELL)
            options.report.write_text(f"{so_far}\nThis report is unfinished: the path {path} had begun.\n")
        cluster.run(path, workloads)
        findings = _gather(found, world)
    return findings


def _on_processes(choice: str, timeout: float, cluster: Options | None) -> dict[int, Findings]:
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
            if cluster and all(other.hosts for other in findings.values()):
                findings = _run_paths(cluster, world, device, timeout, found)
        if rank == 0:
            _print(findings, cluster)
        # torchrun ends every rank as soon as one exits with a failure.
        dist.barrier()
        dist.destroy_process_group()
    except torch.OutOfMemoryError as error:
        found.problems.append((f"The inputs did not fit. {error}", "Lower --tokens."))
        findings = {rank: found}
        _print(findings, cluster)
    except (RuntimeError, ValueError) as error:
        remedy = (
            "Check that every rank has started, is still alive and can reach MASTER_ADDR. "
            "GLOO_SOCKET_IFNAME chooses the interface."
        )
        found.problems.append((f"The ranks could not reach each other. {error}", remedy))
        findings = {rank: found}
        _print(findings, cluster)
    return findings


def run(device: str, timeout: float, cluster: Options | None = None) -> bool:
    """Prints what it finds, and returns whether all is well."""
    if launch.is_launched():
        findings = _on_processes(device, timeout, cluster)
    elif cluster:
        raise ValueError(
            "--cluster needs a process for each rank. Start it with srun, or as "
            "`torchrun --nproc-per-node gpu -m tokenyard doctor --cluster`."
        )
    else:
        findings = _on_threads(device, timeout)
    return not any(found.problems for found in findings.values())

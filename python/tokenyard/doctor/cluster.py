"""`tokenyard doctor --cluster`: every path that the job has, checked exactly and timed.

A *path* is one kind of window and link. The ranks use no collective of PyTorch's within one, so a rank that fails
leaves the others to the exchange's deadline, and all meet again before the next.
"""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

import tokenyard as ty
from tokenyard import _C
from tokenyard.doctor import deep_ep_steps
from tokenyard.doctor.checks import Findings, Timings
from tokenyard.doctor.steps import Step, measure, modes, our_steps, with_variables
from tokenyard.doctor.workload import Shape, Weights, Workload
from tokenyard.group import default_experts

PATHS = ("default", "host_windows", "no_mnnvl", "two_hosts", "nvshmem", "deep_ep")

# For one size of call: what the path is, and its steps.
_Opened = contextlib.AbstractContextManager[tuple[str, Sequence[Step]]]


@dataclass(frozen=True)
class Options:
    report: Path
    paths: Sequence[str] = PATHS
    tokens: Sequence[int] = ()  # Of each rank. By default a small, a decoding and a large call.


@dataclass(frozen=True)
class _Settings:
    """How to make an exchange take a path."""

    variables: dict[str, str] = field(default_factory=dict)
    allow_mnnvl: bool = True


def _has_nvshmem() -> bool:
    built = Path(_C.__file__).with_name("lib").joinpath("libtokenyard_nvshmem.so").exists()
    return built and all(map(importlib.util.find_spec, ("nvidia", "nvidia.nvshmem")))


class Cluster:
    """One rank's run. Every method is collective. `findings` are all ranks', after the round trip."""

    def __init__(
        self, world: dist.ProcessGroup, device: torch.device, timeout: float, findings: dict[int, Findings]
    ) -> None:
        self._world, self._device, self._timeout = world, device, timeout
        self._found = findings[world.rank()]
        self._hosts = self._found.hosts
        self._machines = [found.machine for found in findings.values()]

    def workloads(self, sizes: Sequence[int]) -> list[Workload]:
        rank, size = self._world.rank(), self._world.size()
        shape = Shape.of(self._device, size)
        self._found.workload = (
            f"hidden {shape.hidden}, inner {shape.inner}, top-{shape.top_k} of {shape.experts} experts"
        )
        weights = Weights(shape, default_experts(shape.experts, rank, size), self._device)
        sizes = sizes or ((8, 128, 4096) if self._device.type == "cuda" else (4, 300))
        return [Workload(shape, tokens, weights, self._world) for tokens in sizes]

    def run(self, path: str, workloads: Sequence[Workload]) -> None:
        reasons: list[str | None] = [None] * self._world.size()
        dist.all_gather_object(reasons, self._why_not(path), self._world)
        timings = self._found.paths[path] = Timings()
        if reason := next(filter(None, reasons), None):
            timings.about = f"Not run, because {reason}."
            return
        # DeepEP's faults are not tokenyard's problems.
        blamed = Findings() if path == "deep_ep" else self._found
        with blamed.trying(f"The path {path}", (Exception,)):
            open_path = self._opener(path)
            for work in workloads:
                with open_path(work) as (timings.about, steps):
                    for step in steps:
                        with with_variables(step.variables):
                            timings.microseconds[work.tokens, step.name, step.captured] = measure(step, work)
        if wrong := [
            f"{name} of {n} tokens" for (n, name, _), us in timings.microseconds.items() if us is None
        ]:
            blamed.add_bug(f"The path {path} gave wrong results in: {'; '.join(dict.fromkeys(wrong))}.")
        if blamed is not self._found:
            timings.about = " ".join([timings.about, *(what for what, _ in blamed.problems)]).strip()

    def _why_not(self, path: str) -> str | None:
        if path == "deep_ep":
            return deep_ep_steps.why_absent()
        if path in ("host_windows", "no_mnnvl", "nvshmem") and self._device.type != "cuda":
            return "it is for GPUs"
        hosts = len(set(self._hosts))
        if path == "host_windows" and len(set(self._machines)) == len(self._hosts):
            return "no two ranks share a machine"
        if path == "no_mnnvl" and len(set(zip(self._hosts, self._machines, strict=True))) == hosts:
            return "no host spans machines"
        if path == "two_hosts" and hosts > 1:
            return "the default path has several hosts"
        if path in ("two_hosts", "nvshmem") and len(self._hosts) == 1:
            return "there is one rank"
        if path == "nvshmem" and not _has_nvshmem():
            return "it is not installed"
        return None

    def _settings(self, path: str) -> _Settings:
        if path == "host_windows":
            return _Settings({"TOKENYARD_WINDOWS": "host", "TOKENYARD_LINK": "nccl"})
        if path == "default":
            return _Settings()
        variables = {"TOKENYARD_LINK": "nvshmem" if path == "nvshmem" else "nccl"}
        if path != "no_mnnvl" and not any(self._hosts):
            variables["TOKENYARD_HOST_ID"] = str(2 * self._world.rank() // self._world.size())
        return _Settings(variables, allow_mnnvl=path != "no_mnnvl")

    def _opener(self, path: str) -> Callable[[Workload], _Opened]:
        if path != "deep_ep":
            return functools.partial(self._open_exchange, self._settings(path))
        group = dist.new_group(backend="nccl") if self._device.type == "cuda" else self._world
        return functools.partial(deep_ep_steps.opened, group)

    @contextlib.contextmanager
    def _open_exchange(self, settings: _Settings, work: Workload) -> Iterator[tuple[str, Sequence[Step]]]:
        with (
            with_variables(settings.variables),
            ty.Exchange(
                self._world,
                num_experts=work.shape.experts,
                top_k=work.shape.top_k,
                hidden=work.shape.hidden,
                max_tokens=work.tokens,
                device=self._device,
                timeout=self._timeout,
                allow_mnnvl=settings.allow_mnnvl,
            ) as ex,
        ):
            yield ex.describe_links(), [step for mode in modes(work) for step in our_steps(ex, work, mode)]
            ex.check()

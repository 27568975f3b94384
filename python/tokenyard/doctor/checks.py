"""What one rank checks. Each failure comes with what to do about it."""

import contextlib
import os
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard import _C, _reference
from tokenyard._formats import layout_of
from tokenyard._threads import own_stream
from tokenyard.explain import explain
from tokenyard.group import AnyGroup
from tokenyard.layer import moe

HIDDEN, TOP_K = 2048, 4
ROUNDS = 5
_EXPERTS_A_RANK = 4
_DTYPE = torch.bfloat16

# gate_up and down, and then each case's format and tokens.
_EXPLAINED_WEIGHTS = ((64, 2 * 1024, HIDDEN), (64, HIDDEN, 1024))
_EXPLAINED_FORMATS = (None, "fp8_block", "fp8_row", "mxfp4", "nvfp4", "int4_g32", "int4_g128", "fp8", "mxfp8")
_EXPLAINED_CASES = ((None, 1), *((format, 1024) for format in _EXPLAINED_FORMATS))

_VARIABLES = ("TOKENYARD_", "NCCL_", "NVSHMEM_", "CUDA_VISIBLE_DEVICES")

_ERRORS = (ValueError, RuntimeError, OSError, MemoryError)
_REPORT = "Try again with TOKENYARD_PORTABLE=1 on a GPU, and report this output as a bug."
# The first whose words are in the error's type or message applies.
_REMEDIES = {
    "PeerTimeout": "Look at the output of the ranks that it names. If they are only slow, raise --timeout.",
    "ValueError": "Correct that, and give every rank the same --device, TOKENYARD_LINK and TOKENYARD_WINDOWS.",
    "out of memory": "Stop the other programs that `nvidia-smi` shows on this GPU.",
    "no kernel image": "Install tokenyard again, with this GPU in TOKENYARD_ARCHITECTURES.",
    "NVSHMEM": "Run with NVSHMEM_DEBUG=INFO, or unset TOKENYARD_LINK to use NCCL.",
    "NCCL": "Run with NCCL_DEBUG=INFO, and set NCCL_SOCKET_IFNAME to an interface that every host can reach.",
}


@dataclass
class Timings:
    """What one rank found on one path of `--cluster`."""

    about: str = ""
    # By tokens, step, and whether it was in a graph. None if the result was wrong.
    microseconds: dict[tuple[int, str, bool], float | None] = field(default_factory=dict)


def _variables() -> str:
    return " ".join(
        f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)
    )


@dataclass
class Findings:
    """One rank's."""

    machine: str = field(default_factory=socket.gethostname)
    device: str = "no device"
    variables: str = field(default_factory=_variables)
    kernels: str = ""
    choices: list[str] = field(default_factory=list)  # The GEMM kernel for each format of weights.
    layer_error: float | None = None
    hosts: list[int] = field(default_factory=list)
    links: str = ""
    tokens: int = 0
    seconds: float | None = None  # Of a round trip, if all were right.
    remote_bytes: int = 0
    workload: str = ""
    paths: dict[str, Timings] = field(default_factory=dict)
    problems: list[tuple[str, str]] = field(default_factory=list)  # What is wrong, and what to do.

    def add_bug(self, what: str) -> None:
        self.problems.append((what, _REPORT))

    @contextlib.contextmanager
    def trying(self, what: str, errors: tuple[type[Exception], ...] = _ERRORS) -> Iterator[None]:
        try:
            yield
        except errors as error:
            said = f"{type(error).__name__}: {error}"
            remedy = next((remedy for words, remedy in _REMEDIES.items() if words in said), _REPORT)
            self.problems.append((f"{what} failed. {said}", remedy))


def find_device(choice: str, local_rank: int, found: Findings) -> torch.device | None:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if choice == "cpu" or (choice == "auto" and gpus == 0):
        found.device = "the CPU" if choice == "cpu" else "the CPU, because PyTorch sees no GPU"
        return torch.device("cpu")
    if gpus == 0:
        remedy = (
            "Check that `nvidia-smi` lists one and that CUDA_VISIBLE_DEVICES does not hide it."
            if torch.version.cuda
            else "Install a build of PyTorch that has CUDA."
        )
        found.problems.append(("PyTorch sees no GPU.", remedy))
        return None
    device = torch.device("cuda", local_rank % gpus)
    gpu = torch.cuda.get_device_properties(device)
    found.device = f"{device}, {gpu.name}, compute capability {gpu.major}.{gpu.minor}"
    if problem := _C.why_unsupported(device.index):
        found.problems.append(
            (f"tokenyard cannot use {device}: {problem}.", "Correct that, or use --device cpu.")
        )
        return None
    return device


def _meta_weights(shape: tuple[int, int, int], format: str | None) -> Tensor | ty.Quantized:
    if format is None:
        return torch.empty(shape, dtype=_DTYPE, device="meta")
    layout = layout_of(format)
    data = torch.empty(*shape[:2], shape[2] // layout.per_element, dtype=layout.data, device="meta")
    return ty.Quantized(data, data.new_empty(layout.scales_shape(shape), dtype=layout.scales), format)


def find_choices(device: torch.device, found: Findings) -> None:
    """What `explain` says of a layer of a common shape, in each format. Cases with one answer share a line."""
    with found.trying("Explaining the kernels"):
        cases = defaultdict(list)
        for format, tokens in _EXPLAINED_CASES:
            weights = [_meta_weights(shape, format) for shape in _EXPLAINED_WEIGHTS]
            x = torch.empty(tokens, HIDDEN, dtype=_DTYPE, device="meta")
            ids = torch.empty(tokens, TOP_K, dtype=torch.int32, device="meta")
            first = explain(moe, x, ids, x.new_empty(ids.shape), *weights, device=device).kernels[0]
            name = format or "bfloat16"
            cases[first.kernel, first.reason].append(f"{name} with 1 token" if tokens == 1 else name)
        found.choices = [
            f"{', '.join(names)}: {kernel}, because {reason}" for (kernel, reason), names in cases.items()
        ]


def check_layer(device: torch.device, found: Findings) -> None:
    """A small layer on this rank alone, against plain PyTorch on the CPU."""
    with found.trying("The layer on one rank"):
        found.kernels = _C.describe_kernels(device.index)
        random = torch.Generator().manual_seed(0)
        x, gate_up, down = (
            (torch.randn(shape, generator=random) / 8).to(_DTYPE)
            for shape in ((64, 256), (4, 256, 256), (4, 256, 128))
        )
        weights, ids = torch.rand(64, 4, generator=random).topk(2)
        out = ty.moe(x.to(device), ids.to(device), weights.to(device), gate_up.to(device), down.to(device))
        expected = _reference.moe(x.float(), ids, weights, gate_up, down, activation=ty.Activation("swiglu"))
        found.layer_error = _reference.worst_row_error(out.cpu(), expected)
        if found.layer_error > 0.02:
            found.add_bug("The layer on one rank gave wrong results.")


def _ids(rank: int, size: int, tokens: int) -> Tensor:
    random = torch.Generator().manual_seed(rank)
    return torch.randint(size * _EXPERTS_A_RANK, (tokens, TOP_K), generator=random)


def payload(numbers: Tensor, turn: int, hidden: int = HIDDEN) -> Tensor:
    """The rows of the tokens with these numbers. They are small integers, so every sum is exact."""
    digits = numbers[:, None] >> 3 * torch.arange(8, device=numbers.device)
    return ((digits + turn) % 8).to(_DTYPE).repeat(1, hidden // 8) + torch.arange(
        hidden, device=numbers.device
    ) % 7


def _arrivals(ex: ty.Exchange, tokens: int) -> Tensor:
    """The number of the token in each row that this rank should get."""
    ids = torch.cat([_ids(rank, ex.size, tokens) for rank in range(ex.size)])
    return torch.cat([torch.where(ids == expert)[0] for expert in ex.local_experts])


def check_round_trip(
    size: int, timeout: float, group: AnyGroup, device: torch.device, found: Findings
) -> None:
    """It launches none of PyTorch's kernels, which could wait for another thread's call on the same GPU."""
    tokens = found.tokens = 1024 if device.type == "cuda" else 128
    with (
        found.trying("The round trip"),
        own_stream(device),
        ty.Exchange(
            group,
            num_experts=size * _EXPERTS_A_RANK,
            top_k=TOP_K,
            hidden=HIDDEN,
            max_tokens=tokens,
            device=device,
            timeout=timeout,
        ) as ex,
    ):
        found.hosts, found.links = ex.hosts, ex.describe_links()
        own, arrivals = ex.rank * tokens + torch.arange(tokens), _arrivals(ex, tokens)
        ids = _ids(ex.rank, size, tokens).to(device)

        def round_trip(x: Tensor) -> tuple[ty.Dispatched[Tensor], Tensor, float]:
            start = time.perf_counter()
            got = ex.dispatch(x, ids)
            out = ex.combine(got.rows, got.route)
            ex.check()
            return got, out, time.perf_counter() - start

        # A rank that finds a wrong row goes on, so that the others do not time out.
        wrong = set()
        for turn in range(2):
            x = payload(own, turn).to(device)
            got, out, _ = round_trip(x)
            if not torch.equal(got.rows[: len(arrivals)].cpu(), payload(arrivals, turn)):
                wrong.add("Dispatch")
            if not torch.equal(out.cpu(), TOP_K * payload(own, turn)):
                wrong.add("Combine")
        seconds = statistics.median(round_trip(x)[2] for _ in range(ROUNDS))
        found.remote_bytes = int(got.route.remote_tokens) * HIDDEN * _DTYPE.itemsize
        found.problems += [(f"{step} gave wrong rows.", _REPORT) for step in sorted(wrong)]
        found.seconds = None if wrong else seconds

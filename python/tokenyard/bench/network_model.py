"""A model of the bytes and the time of an exchange that spans hosts. `python -m` on this module prints its tables.

Routing is uniform, hosts have equally many ranks and experts, and each rank has a network card of its own. Nothing here
has been compared with a real network.
"""

import math
from dataclasses import dataclass

NETWORK_GB_PER_S = 50.0
NVLINK_GB_PER_S = 160.0
COPY_GB_PER_S = 32 * 49.0  # The NVSHMEM link's kernels have 32 SMs.
COPIES = (
    4  # Of a row that crosses: into its message, into and out of NVSHMEM's memory, and out of its message.
)
NETWORK_LATENCY_US = 5.0  # One way.
NVLINK_ROUND_TRIP_US = 2.0
KERNEL_US = 3.0
TASK_US = 2.0  # Of one task within a kernel, with the barrier that follows it.

# What DeepEP publishes for V1's low-latency dispatch and combine at 128 tokens, in µs, by the number of ranks.
DEEP_EP_US = {16: (118, 195), 32: (155, 273), 64: (173, 314), 128: (192, 369), 256: (194, 360)}


@dataclass(frozen=True)
class Call:
    """What follows one another in a call over NVSHMEM, however many hosts there are."""

    is_combine: bool
    tasks: int
    nvlink_round_trips: float
    row_per_slot: bool = False
    crossings: int = 1
    kernels: int = 4

    @property
    def fixed_microseconds(self) -> float:
        waits = self.crossings * NETWORK_LATENCY_US + self.nvlink_round_trips * NVLINK_ROUND_TRIP_US
        return waits + self.kernels * KERNEL_US + self.tasks * TASK_US


DISPATCH = Call(is_combine=False, tasks=12, nvlink_round_trips=3.5)
COMBINE = Call(is_combine=True, tasks=15, nvlink_round_trips=1.5)
STAND_IN_COMBINE = Call(is_combine=True, tasks=16, nvlink_round_trips=1.5, row_per_slot=True)


def _padded(size: int) -> int:
    return -(-size // 16) * 16


@dataclass(frozen=True)
class Cluster:
    hosts: int
    ranks_per_host: int = 8
    experts: int = 256
    top_k: int = 8
    hidden: int = 7168

    def _rows_for_one_of(self, places: int, call: Call) -> float:
        """The rows that a token has for a given one of `places` that share the experts equally."""
        if call.row_per_slot:
            return self.top_k / places
        elsewhere = self.experts - self.experts // places
        return 1 - math.comb(elsewhere, self.top_k) / math.comb(self.experts, self.top_k)

    def network_rows(self, call: Call) -> float:
        """For each token."""
        return (self.hosts - 1) * self._rows_for_one_of(self.hosts, call)

    def row_bytes(self, call: Call) -> int:
        """FP8 with its scales one way, and BF16 the other."""
        return (
            2 * self.hidden if call.is_combine else _padded(self.hidden) + _padded(4 * -(-self.hidden // 128))
        )

    def network_bytes(self, tokens: int, call: Call) -> float:
        """That a rank sends. In a dispatch, each slot's expert, index and weight travel too."""
        return (
            tokens
            * self.network_rows(call)
            * (self.row_bytes(call) + (0 if call.is_combine else 10 * self.top_k))
        )

    def nvlink_bytes(self, tokens: int, call: Call) -> float:
        """That a rank reads or writes within its host. It holds one window for each host itself."""
        ranks = self.hosts * self.ranks_per_host
        return tokens * (ranks - self.hosts) * self._rows_for_one_of(ranks, call) * self.row_bytes(call)

    def _on_the_wires(self, tokens: int, call: Call) -> tuple[float, float]:
        network = self.network_bytes(tokens, call) / NETWORK_GB_PER_S / 1e3
        return network, self.nvlink_bytes(tokens, call) / NVLINK_GB_PER_S / 1e3

    def chunked_microseconds(self, tokens: int, call: Call) -> float:
        """Of a large call, in which the network and NVLink work at the same time. On the wires alone."""
        return max(self._on_the_wires(tokens, call))

    def decoding_microseconds(self, tokens: int, call: Call) -> float:
        """Over NVSHMEM, where nothing overlaps."""
        copies = COPIES * self.network_bytes(tokens, call) / COPY_GB_PER_S / 1e3
        return call.fixed_microseconds + copies + sum(self._on_the_wires(tokens, call))


def _table(heads: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heads, ["---"] * len(heads), *rows))


def _whole(*values: float) -> str:
    return ", ".join(f"{value:.0f}" for value in values)


def tables() -> tuple[str, str]:
    """Of large calls, and of decoding."""
    large, decoding, both = [], [], (DISPATCH, COMBINE)
    for ranks in (16, 32, 64, 128, 256, 320):
        cluster = Cluster(ranks // 8, experts=max(256, ranks))
        large.append(
            [
                str(ranks),
                f"{cluster.network_rows(DISPATCH):.2f}",
                _whole(*(cluster.network_bytes(4096, call) / 1e6 for call in both)),
                _whole(*(cluster.nvlink_bytes(4096, call) / 1e6 for call in both)),
                _whole(*(cluster.chunked_microseconds(4096, call) for call in both)),
            ]
        )
        few, many = (
            _whole(*(cluster.decoding_microseconds(tokens, call) for call in (*both, STAND_IN_COMBINE)))
            for tokens in (8, 128)
        )
        decoding.append([str(ranks), few, many, _whole(*DEEP_EP_US.get(ranks, ()))])
    return (
        _table(["ranks", "network rows a token", "network MB", "NVLink MB", "µs"], large),
        _table(
            ["ranks", "modelled µs, 8 tokens", "modelled µs, 128 tokens", "DeepEP's µs, 128 tokens"], decoding
        ),
    )


if __name__ == "__main__":
    print(*tables(), sep="\n\n")

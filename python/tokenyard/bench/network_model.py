"""A model of what crosses each link when an exchange spans hosts. `python -m` on this module prints its table.

Routing is uniform, hosts have equally many ranks and experts, and each rank has a network card of its own.
"""

import math
from dataclasses import dataclass

NETWORK_GB_PER_S = 50.0
NVLINK_GB_PER_S = 160.0


def _padded(size: int) -> int:
    return -(-size // 16) * 16


@dataclass(frozen=True)
class Cluster:
    hosts: int
    ranks_per_host: int = 8
    experts: int = 256
    top_k: int = 8
    hidden: int = 7168

    def _reaches(self, places: int) -> float:
        """The chance that a token has a slot in a given one of `places` that share the experts equally."""
        elsewhere = self.experts - self.experts // places
        return 1 - math.comb(elsewhere, self.top_k) / math.comb(self.experts, self.top_k)

    @property
    def network_rows(self) -> float:
        """For each token, each way."""
        return (self.hosts - 1) * self._reaches(self.hosts)

    @property
    def nvlink_rows(self) -> float:
        """That a rank reads or writes within its host, for each token that a rank has. It holds one window a host."""
        ranks = self.hosts * self.ranks_per_host
        return (ranks - self.hosts) * self._reaches(ranks)

    def row_bytes(self, combine: bool) -> int:
        """FP8 with its scales one way, and BF16 the other."""
        return 2 * self.hidden if combine else _padded(self.hidden) + _padded(4 * -(-self.hidden // 128))

    def network_bytes(self, tokens: int, combine: bool) -> float:
        """That a rank sends. Each slot's expert travels too, and in a dispatch its weight."""
        return tokens * self.network_rows * (self.row_bytes(combine) + self.top_k * (2 if combine else 6))

    def nvlink_bytes(self, tokens: int, combine: bool) -> float:
        return tokens * self.nvlink_rows * self.row_bytes(combine)

    def microseconds(self, tokens: int, combine: bool, overlapped: bool) -> float:
        """On the wires alone."""
        network = self.network_bytes(tokens, combine) / NETWORK_GB_PER_S / 1e3
        nvlink = self.nvlink_bytes(tokens, combine) / NVLINK_GB_PER_S / 1e3
        return max(network, nvlink) if overlapped else network + nvlink


def table() -> str:
    lines = [
        "| ranks | network rows a token | network MB | NVLink MB | µs, 4096 tokens | µs, 128 tokens |",
        "| --- " * 6 + "|",
    ]
    for ranks in (16, 32, 64, 128, 256, 320):
        cluster = Cluster(ranks // 8, experts=max(256, ranks))
        both = (False, True)
        cells = [
            [f"{cluster.network_rows:.2f}"],
            [f"{cluster.network_bytes(4096, combine) / 1e6:.0f}" for combine in both],
            [f"{cluster.nvlink_bytes(4096, combine) / 1e6:.0f}" for combine in both],
            [f"{cluster.microseconds(4096, combine, overlapped=True):.0f}" for combine in both],
            [f"{cluster.microseconds(128, combine, overlapped=False):.0f}" for combine in both],
        ]
        lines.append(f"| {ranks} | {' | '.join(', '.join(cell) for cell in cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())

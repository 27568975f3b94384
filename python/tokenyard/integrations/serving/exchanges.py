"""A process's exchanges, which its layers share, and how their errors reach the engine."""

import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

import tokenyard as ty

# What a call may allocate if every slot of every rank comes to this one. It bounds the tokens of a call.
SCRATCH_BYTES = 4 << 30
# A peer may be compiling its kernels.
_DEFAULT_TIMEOUT = "300"


def _timeout() -> float:
    text = os.environ.get("TOKENYARD_TIMEOUT", _DEFAULT_TIMEOUT)
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"TOKENYARD_TIMEOUT is {text!r}, but must be a number of seconds.") from None


class Status:
    """The exchanges' `status`, on its way to the host behind the current stream's work."""

    def __init__(self, exchanges: Sequence[ty.Exchange]) -> None:
        self._copies = [(exchange, exchange.status.to("cpu", non_blocking=True)) for exchange in exchanges]

    def check(self) -> None:
        """Raises any error of the calls before it. Call it once the engine has waited for that stream."""
        for exchange, status in self._copies:
            if status.item():
                exchange.check()
                raise RuntimeError(
                    "tokenyard's exchange failed during this step, so its results are not valid."
                )


class Exchanges:
    """One exchange for each process group and shape of layer."""

    def __init__(self) -> None:
        self._open: dict[tuple[object, ...], ty.Exchange] = {}

    def get(
        self,
        group: dist.ProcessGroup,
        *,
        num_experts: int,
        top_k: int,
        hidden: int,
        inner: int,
        max_tokens: int,
        device: torch.device,
        in_flight: int = 1,
        invariant: bool = False,
        placement: Sequence[Sequence[int]] | None = None,
    ) -> ty.Exchange:
        """Every rank calls it as the model loads, so that the engine's profile of its memory counts the windows.

        Args:
            group: With `"gloo"`, so that ranks can wait for each other's loading without a GPU.
            inner: The experts' intermediate size.
            max_tokens: The engine's largest batch. The exchange's own may be smaller: see `Experts.exchanged`.
        """
        # A row, its intermediate and its result, each in 16 bits.
        rows = SCRATCH_BYTES // (2 * (2 * hidden + inner))
        max_tokens = max(1, min(max_tokens, rows // (group.size() * top_k)))
        lists = None if placement is None else [list(experts) for experts in placement]
        key = (group, num_experts, top_k, hidden, max_tokens, device, in_flight, invariant, str(lists))
        if key not in self._open:
            # One rank may take much longer to load than the exchange would wait.
            dist.barrier(group)
            self._open[key] = ty.Exchange(
                group,
                num_experts=num_experts,
                top_k=top_k,
                hidden=hidden,
                max_tokens=max_tokens,
                device=device,
                timeout=_timeout(),
                in_flight=in_flight,
                invariant=invariant,
                placement=lists,
                counters=False,
            )
        return self._open[key]

    def status(self) -> Status:
        """Call it after a step's last layer, and outside any graph. It does not wait."""
        return Status(list(self._open.values()))

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

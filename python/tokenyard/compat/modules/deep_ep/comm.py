"""What DeepEP 2.5 offers for any buffer or group. There are no NCCL handles here."""

from typing import Any

import torch

from deep_ep._exchanges import Group, rank_and_size
from deep_ep.buffers.base import BufferBase


def get_physical_domain_size(group: Group | BufferBase) -> tuple[int, int]:
    """One domain of all the ranks: an exchange hides its hosts."""
    return 1, rank_and_size(group.group if isinstance(group, BufferBase) else group)[1]


def get_logical_domain_size(
    group: Group | BufferBase, allow_hybrid_mode: bool | None = None
) -> tuple[int, int]:
    return get_physical_domain_size(group)


def get_comm_stream(buffer: BufferBase) -> torch.cuda.Stream:
    return buffer.get_comm_stream()


def barrier(buffer: Any, *options: bool, **named_options: bool) -> None:
    buffer.barrier(*options, **named_options)


def destroy_all_managed_nccl_comm() -> None:
    """No communicator outlives its buffer, so there is none to destroy."""

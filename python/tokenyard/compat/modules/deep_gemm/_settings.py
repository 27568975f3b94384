"""DeepGEMM's settings, which hold for the whole process. Only the SMs and the alignment affect tokenyard's GEMMs."""

import operator
from dataclasses import dataclass

import torch

from deep_gemm import _real

_DEFAULT_ALIGNMENT = 128


@dataclass
class _Settings:
    sms: int = 0  # All of them.
    alignment: int = _DEFAULT_ALIGNMENT
    tc_util: int = 0
    pdl: bool = False


_current = _Settings()


def _within(name: str, value: int, least: int, most: int = 2**31 - 1) -> int:
    if not least <= operator.index(value) <= most:
        raise ValueError(f"{name} is {value}, but must be from {least} to {most}.")
    return operator.index(value)


def _all_sms() -> int:
    if not torch.cuda.is_available():
        return torch.get_num_threads()
    return int(torch.cuda.get_device_properties().multi_processor_count)


def sms() -> int | None:
    """As tokenyard's calls take it."""
    return _current.sms or None


def set_num_sms(new_num_sms: int) -> None:
    """0 means all. Without a GPU, it counts threads."""
    count = _within("the number of SMs", new_num_sms, 0)
    _real.forward_setting("set_num_sms", count)
    _current.sms = 0 if count and count == _all_sms() else count


def get_num_sms() -> int:
    return _current.sms or _all_sms()


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    alignment = _within("the alignment", new_value, 1)
    _real.forward_setting("set_mk_alignment_for_contiguous_layout", alignment)
    _current.alignment = alignment


def get_mk_alignment_for_contiguous_layout() -> int:
    return _current.alignment


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """What DeepGEMM answers on Hopper, since engines size their buffers by it. Any alignment works here."""
    return _DEFAULT_ALIGNMENT


def set_tc_util(new_tc_util: int) -> None:
    _current.tc_util = _within("the percentage", new_tc_util, 0, 100)
    _real.forward_setting("set_tc_util", _current.tc_util)


def get_tc_util() -> int:
    return _current.tc_util or 100


def set_pdl(new_enable_pdl: bool) -> None:
    _current.pdl = bool(new_enable_pdl)
    _real.forward_setting("set_pdl", _current.pdl)


def get_pdl() -> bool:
    return _current.pdl


def set_ignore_compile_dims(new_value: bool) -> None:
    _real.forward_setting("set_ignore_compile_dims", new_value)


def set_block_size_multiple_of(new_value: int | tuple[int, int]) -> None:
    _real.forward_setting("set_block_size_multiple_of", new_value)


def use_deterministic_algorithms(enabled: bool) -> None:
    """tokenyard's GEMMs always are."""
    _real.forward_setting("use_deterministic_algorithms", enabled)

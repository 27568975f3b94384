"""A platform plug-in with which SGLang runs on the CPU in plain PyTorch. The folder beside this file registers it.

SGLang's own CPU platform needs kernels that are built from its repository. On any platform that it does not know,
its operators take their `forward_native`. Nothing here touches an expert layer.
"""

import functools

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.interface import PlatformEnum, SRTPlatform


class PlainPyTorch(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT

    def get_default_attention_backend(self):
        return "torch_native"

    def is_pin_memory_available(self, device=None):
        return False

    def init_backend(self):
        """What data-parallel attention and the load balancer need."""
        from sglang.srt.layers import dp_attention
        from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

        dp_attention.memcpy_func = dp_attention.memcpy_cpu
        TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda self: 1
        module_of = torch.get_device_module
        torch.get_device_module = functools.cache(lambda device=None: module_of(device or "cpu"))
        torch.cpu.empty_cache = self.empty_cache


def activate():
    return None if torch.cuda.is_available() else f"{__name__}:PlainPyTorch"

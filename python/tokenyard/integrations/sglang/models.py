"""What SGLang's models do around their expert layers, which the layers themselves do not show."""

import traceback

from torch import nn

# These read or rewrite the experts' parameters with code of their own.
_OWN_KERNELS = frozenset({"bailing_moe_v3", "beam", "ergo", "inkling_common", "kimi_k3_amd", "muse_spark"})
# These multiply by `routed_scaling_factor` themselves after an all-to-all, and on any device but CUDA.
_OWN_SCALING = frozenset({"deepseek_v2", "dots3_common", "glm4_moe", "glm4_moe_lite", "minicpm5"})
# These give the load balancer views of the parameters as they are before tokenyard converts them.
_EARLY_VIEWS = frozenset({"bailing_moe", "sarvam_moe"})


class Block:
    """The module of a model whose constructor is building `layer`.

    A model may borrow another's block, and a draft model may differ from its target, so their names say too little.
    """

    def __init__(self, layer: nn.Module) -> None:
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        block = next((c for c in callers if isinstance(c, nn.Module) and c is not layer), None)
        paths = (base.__module__ for base in type(block).__mro__)
        models = {path.split(".")[3] for path in paths if path.startswith("sglang.srt.models.")}
        self.has_own_kernels = bool(models & _OWN_KERNELS)
        self.has_own_scaling = bool(models & _OWN_SCALING)
        self.has_early_views = bool(models & _EARLY_VIEWS)

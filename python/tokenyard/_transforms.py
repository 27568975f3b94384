"""Finds out whether PyTorch is tracing or transforming a call, which then cannot go straight to its kernel."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _functorch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import _pytree

_TRACING_MODES = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.FUNCTIONAL)

# Every call asks these, so they are looked up once.
_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack
_is_transforming = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing


def intercepted() -> bool:
    """Whether a compiler, a dispatch mode or a transform has to see each operator."""
    if _is_compiling() or _dispatch_modes() or _is_transforming() or _is_jit_tracing():
        return True
    # A tracer that runs before the dispatcher has a function mode, which is quicker to ask for.
    return _function_modes() > 0 and torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)


def traced() -> bool:
    """Of those, whether it is one that records the call, or may have no values to give it."""
    return intercepted() and (
        _is_compiling()
        or get_proxy_mode() is not None
        or any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)
        or _is_transforming()
        or _is_jit_tracing()
    )


def traced_without_guards() -> bool:
    """Whether the graph may be run with inputs that need gradients, even if these do not."""
    return traced() and (torch.compiler.is_exporting() or not _is_compiling())


def refuse_unsupported() -> None:
    if _is_jit_tracing():
        raise NotImplementedError(
            "torch.jit.trace cannot record tokenyard's calls. Use torch.compile or torch.export."
        )
    if (transform := _functorch.peek_interpreter_stack()) is not None:
        raise NotImplementedError(
            f"tokenyard's calls do not support torch.func's {transform.key().name.lower()}. Put a batch's tokens "
            "in one call, take gradients with backward() or torch.autograd.grad, and trace with torch.export."
        )


def require_untraced(what: str) -> None:
    """For a call that is no operator. torch.compile runs it outside its graphs."""
    if not torch.compiler.is_dynamo_compiling() and traced():
        raise NotImplementedError(f"{what} cannot be traced or transformed. Use tokenyard.Exchange.")


def refuse_tangents(values: Any) -> None:
    if forward_ad._current_level < 0:
        return
    for leaf in _pytree.tree_leaves(values):
        if isinstance(leaf, Tensor) and forward_ad.unpack_dual(leaf).tangent is not None:
            raise NotImplementedError(
                "An argument has a tangent, but tokenyard's calls do not support forward-mode AD. "
                "Use reverse mode, or detach it."
            )

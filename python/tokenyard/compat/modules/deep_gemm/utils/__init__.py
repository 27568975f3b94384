"""The helpers, which are also attributes of `deep_gemm` itself."""

from deep_gemm import _real
from deep_gemm.utils import layout, math
from deep_gemm.utils.layout import *  # noqa: F403
from deep_gemm.utils.math import *  # noqa: F403

__all__ = ["layout", "math"]
__all__ += layout.__all__
__all__ += math.__all__

__getattr__ = _real.fallback(__name__)

"""What the back ends for inference engines share. It imports no engine, and uses only tokenyard's public interface.

An engine's loader fills the parameters that the engine itself created. A back end then does this, for each layer:

| when | call |
| --- | --- |
| the parameters exist | `reserve` |
| they are loaded | `convert`, whose weights go into an `Experts` |
| its ranks exchange tokens | `Exchanges.get` |
| each forward pass | `Experts.local` or `Experts.exchanged` |
| each step's results leave the GPU | `Exchanges.status`, and later its `check` |
"""

from tokenyard.integrations.layouts import LAYOUTS, Layout, Unsupported, int4_layout
from tokenyard.integrations.serving.exchanges import Exchanges, Status
from tokenyard.integrations.serving.experts import Experts, local_ids
from tokenyard.integrations.serving.hooks import Engine, overridden
from tokenyard.integrations.serving.weights import convert, reserve

__all__ = [
    "LAYOUTS",
    "Engine",
    "Exchanges",
    "Experts",
    "Layout",
    "Status",
    "Unsupported",
    "convert",
    "int4_layout",
    "local_ids",
    "overridden",
    "reserve",
]

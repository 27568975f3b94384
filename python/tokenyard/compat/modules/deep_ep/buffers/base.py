"""What the buffers have in common."""

import torch

from deep_ep._exchanges import Exchanges, Group
from deep_ep._streams import Streams


class BufferBase:
    def __init__(self, group: Group, timeout: float, explicitly_destroy: bool) -> None:
        self.group = group
        self.explicitly_destroy = explicitly_destroy
        self._exchanges = Exchanges(group, timeout)
        self._streams = Streams()

    def destroy(self) -> None:
        """Frees the buffer once its queued calls have finished. It is not collective."""
        self._exchanges.close()

    def get_comm_stream(self) -> torch.cuda.Stream:
        """Where asynchronous calls on the current GPU run."""
        return self._streams.communication()

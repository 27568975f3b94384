"""The communication that the layers of a sharded model share: a coordinator, its server and the tokens' exchanges."""

from typing import Any

import torch

import tokenyard as ty
from tokenyard.group import AnyGroup
from tokenyard.shards.coordinator import Coordinator
from tokenyard.shards.server import Server


class Exchanges:
    """Making it is collective. A deep copy of the model shares it with the original."""

    def __init__(self, group: AnyGroup, *, max_tokens: int, timeout: float, **options: Any) -> None:
        if max_tokens < 1:
            raise ValueError(f"max_tokens is {max_tokens}, but must be at least 1.")
        self.coordinator = Coordinator(group, timeout)
        self.server = Server(self.coordinator)
        self.max_tokens = max_tokens
        # Set once an eval-mode pass with gradients enabled has timed out waiting for the other ranks to make one.
        self.evaluates_alone = False
        self._options = {"max_tokens": max_tokens, "timeout": timeout, **options}
        self._made: dict[tuple[int, int, int, torch.device], ty.Exchange] = {}

    def get(self, experts: int, top_k: int, hidden: int, device: torch.device) -> ty.Exchange:
        """Layers of one shape share an exchange. It is made on first use, so the model may move after sharding."""
        key = (experts, top_k, hidden, device)
        if key not in self._made:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("Run the sharded model once on every rank before capturing it in a graph.")
            with torch.inference_mode(False):
                self._made[key] = ty.Exchange(
                    self.coordinator.group,
                    num_experts=experts,
                    top_k=top_k,
                    hidden=hidden,
                    device=device,
                    excluded=self.coordinator.exchange.excluded,
                    **self._options,
                )
        return self._made[key]

    def check(self) -> None:
        with self.coordinator.calling():
            for exchange in self._made.values():
                exchange.check()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Exchanges":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("A sharded model cannot be pickled. Save its state_dict(), or use save_pretrained().")

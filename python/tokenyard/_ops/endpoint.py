"""An exchange as the operators know it, and what keeps every rank's calls the same under autograd and compilers.

Autograd skips a call whose inputs need no gradient, which would leave the peers waiting. So a rank that has to take
part is given an *anchor*: an empty tensor that needs one. Dispatch hands it on to combine through the route. CPU ranks
vote in every call on whether they have to, and GPU ranks once: see poll.py.

A compiler may drop, reorder or repeat an operator that seems to have no effect. So each exchange operator is
declared to change a tensor, `order`, which all exchanges on a device share. Backward passes change another, because
a tensor that both changed would fail autograd's version checks.
"""

import functools
import itertools
import threading
import weakref
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tokenyard import _C
from tokenyard._graphs import follow_graphs
from tokenyard._ops.autograd import need_gradients
from tokenyard._ops.operands import Operand, make_grad_proxy
from tokenyard._ops.plan import Sizes
from tokenyard._ops.poll import Poll
from tokenyard._ops.schema import EagerOnly, Mutated
from tokenyard._rebalance.tracking import UsedWeights
from tokenyard._threads import in_background
from tokenyard._transforms import traced

_handles = itertools.count(1)
_live: "weakref.WeakValueDictionary[int, Endpoint]" = weakref.WeakValueDictionary()
_renewing = threading.RLock()


class ExchangeArgs(NamedTuple):
    """An exchange, as an operator takes it. Being a tuple, it is not saved through autograd: `order` changes."""

    sizes: Sizes
    order: Mutated | None
    backward_order: Tensor | None = None
    anchor: Tensor | None = None
    vote: bool = False  # Whether this rank is known to need gradients.
    kept_alive: EagerOnly[object] = None

    def endpoint(self) -> "Endpoint | None":
        """None if the exchange is local or gone, or if its handle is only a symbol in a graph being traced."""
        handle = self.sizes.handle
        return _live.get(handle) if isinstance(handle, int) else None

    def require_endpoint(self) -> "Endpoint":
        if (endpoint := self.endpoint()) is None:
            raise ValueError(
                "This Exchange has been closed or collected, or has had exclude() or rebalance() called, since this "
                "graph was made. Run the forward pass again, on one that lasts until the backward pass."
            )
        return endpoint

    def native(self, rows: Tensor | Operand, device: torch.device) -> _C.AnyExchange:
        sizes = self.sizes
        if sizes.handle:
            return self.require_endpoint().native
        return _C.local_exchange(
            sizes.local_experts, sizes.top_k, rows.shape[1], sizes.max_tokens, device.index
        )

    def voting_for(self, *inputs: Tensor | None) -> "ExchangeArgs":
        """A traced graph may be run with inputs that need gradients where its examples did not."""
        return self._replace(vote=True) if not self.vote and need_gradients(*inputs) else self

    def any_rank_wants_gradients(self, kind: str, votes: Tensor) -> bool:
        """After a call of this `kind`, whose last result was `votes`."""
        if self.vote:
            return True
        endpoint = self.endpoint()
        return endpoint.polls[kind].hear() if endpoint is not None and endpoint.polls else bool(votes.any())

    def for_backward(self) -> "ExchangeArgs":
        """The endpoint then lives as long as the autograd graph does."""
        return ExchangeArgs(self.sizes, self.backward_order, kept_alive=self.endpoint())


@functools.cache
def _order_tensors(device: torch.device) -> tuple[Tensor, Tensor]:
    forward, backward = (torch.zeros(1, dtype=torch.int32, device=device) for _ in range(2))
    for tensor in (forward, backward):
        # What mark_static_address does, so that CUDA graphs may change it, without importing the compiler.
        tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
    return forward, backward


def _close_unreachable(native: _C.Exchange) -> None:
    """The garbage collector may be running on one of the exchange's own threads, which closing waits for."""
    if max(native.hosts) > 0 and threading.current_thread() is not threading.main_thread():
        in_background(native.release)
    else:
        native.release()


class PendingMove(Protocol):
    """Weights that have arrived for a rebalance, and wait for its switch."""

    experts: list[int]

    def commit(self) -> None: ...
    def note(self) -> None: ...


class Endpoint:
    """With no `native` it is local, and a backward pass concerns no other rank."""

    def __init__(self, sizes: Sizes, training: bool = False) -> None:
        self.sizes = sizes
        self.sms: int | None = None
        self.training = training
        self.votes = False
        self.polls: dict[str, Poll] = {}
        self.shares_gpu = False
        self.order: Tensor | None = None
        self.backward_order: Tensor | None = None
        self.anchor: Tensor | None = None

    def make_tensors(self, device: torch.device) -> None:
        self.device = device
        with torch.inference_mode(False):
            self.order, self.backward_order = _order_tensors(device)
            self.anchor = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
        # Loading a kernel waits for the device, so a quantising dispatch must not be the first to need these.
        for dtype in (torch.bfloat16, torch.float16):
            make_grad_proxy(Operand(self.order), dtype)

    def connect(self, native: _C.Exchange, group: _C.RankGroup, timeout: float) -> None:
        """After `make_tensors`."""
        self.native, device = native, self.device
        self.member = group.identity, group.rank
        self.used = UsedWeights(group.rank)
        self.move: PendingMove | None = None
        weakref.finalize(self, self.used.forget)
        self.renew()
        if device.type == "cuda":
            follow_graphs()
        # CPU ranks wait for each other in every call, so they can find out whether any needs gradients.
        self.votes = device.type == "cpu" and group.size > 1
        if device.type == "cuda" and group.size > 1:
            self.polls = {} if self.training else self.make_polls(group, timeout)
            self.shares_gpu = native.neighbours > 1
        if self.shares_gpu:
            self._keep_backward_on_this_thread()
        # The native destructor would wait for queued kernels with the GIL held.
        weakref.finalize(self, _close_unreachable, native)

    def make_polls(self, group: _C.RankGroup, timeout: float) -> dict[str, Poll]:
        kinds = ("dispatch", "combine", "moe")
        polls = {kind: Poll(kind, group, self.native, self.device, timeout) for kind in kinds}
        for poll in polls.values():
            poll.of_all_kinds.update(polls.values())
        return polls

    def renew(self) -> None:
        """Takes the present placement and hosts, under a new handle. What has the last one is void."""
        native = self.native
        _live.pop(self.sizes.handle, None)
        self.sizes = now = self.sizes._replace(
            handle=next(_handles),
            local_experts=len(native.local_experts),
            most_experts=max(map(len, native.placement)),
            hosts=max(native.hosts) + 1,
        )
        self.sms = native.default_sms
        self.used.renew(now.handle, native.placement)
        self._epoch = native.epoch
        _live[now.handle] = self

    def catch_up(self) -> None:
        """After a call that may have begun another epoch, even if it raised. Ctrl-C does not leave it half done."""
        with _renewing:
            try:
                self._catch_up()
            except KeyboardInterrupt:
                self._catch_up()
                raise

    def _catch_up(self) -> None:
        if self._epoch == self.native.epoch:
            return
        move = self.move if self.move and self.move.experts == self.native.local_experts else None
        if move is not None:
            move.commit()
        self.renew()
        self.move = None
        if move is not None:
            move.note()

    def siblings(self) -> list["Endpoint"]:
        """Those that this rank has on the group, this one included."""
        with _renewing:
            known = [reference() for reference in _live.valuerefs()]
        return [one for one in known if one is not None and one.member == self.member]

    def arguments(self, kind: str, own: bool, anchor: Tensor | None = None) -> ExchangeArgs:
        """For a call whose `own` inputs need gradients or not."""
        if self.shares_gpu:
            self._keep_backward_on_this_thread()
        wanted = self._wanted(kind, own) if torch.is_grad_enabled() else False
        if not own and wanted is not False:
            anchor = self.anchor
        return ExchangeArgs(self.sizes, self.order, self.backward_order, anchor, own or bool(wanted))

    def _wanted(self, kind: str, own: bool) -> bool | None:
        """Whether any rank needs gradients, or None if only the call's end will tell."""
        if self.polls:
            poll = self.polls[kind]
            # A compiler has to read the answer only once there is one.
            if torch.compiler.is_compiling() or poll.answer is None:
                poll.tell(own, traced())
            return poll.answer
        if self.training or not self.votes:
            return self.training
        return True if traced() else None

    def _keep_backward_on_this_thread(self) -> None:
        """Autograd has one thread for a GPU, on which a rank's backward pass would wait for those queued behind it."""
        if not torch.compiler.is_compiling():
            torch.autograd.set_multithreading_enabled(False)

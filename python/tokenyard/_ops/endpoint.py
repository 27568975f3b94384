"""An exchange as the operators know it, and what keeps every rank's calls the same under autograd and compilers.

Autograd skips a call whose inputs need no gradient, which would leave the peers waiting. So a rank that has to take
part is given an *anchor*: an empty tensor that needs one. Dispatch hands it on to combine through the route. CPU ranks
vote in every call on whether they have to, and GPU ranks once: see poll.py.

A compiler may drop, reorder or repeat an operator that seems to have no effect. So each exchange operator is
declared to change `order`, which all exchanges on a device share. Backward passes change `back` instead, because
a tensor that both changed would fail autograd's version checks.
"""

import functools
import itertools
import threading
import weakref
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from tokenyard import _C, _bridge
from tokenyard._graphs import follow_graphs
from tokenyard._ops.operator import Arguments, Operator, Results
from tokenyard._ops.poll import Poll
from tokenyard._rebalance.tracking import UsedWeights
from tokenyard._threads import in_background
from tokenyard._transforms import traced

FORWARD = "SymInt[] exchange, Tensor(a!)? order, Tensor? back, Tensor? anchor, bool vote, SymInt? sms"
BACKWARD = "SymInt[] exchange, Tensor(a!)? back, SymInt? sms"

# The route's numbers are its tokens, its capacity and its expected rows.
ROUTE = "Tensor plan, SymInt[] route"

# Words of a plan, as in src/exchange/layout/route_layout.h.
ROWS_NEEDED, REMOTE_TOKENS, VISITS, _STARTS = 0, 1, 2, 8

_handles = itertools.count(1)
_live: "weakref.WeakValueDictionary[int, Endpoint]" = weakref.WeakValueDictionary()
_renewing = threading.RLock()


class Sizes(NamedTuple):
    """An operator's `exchange`. Handle 0 is a rank that owns every expert, with exactly `max_tokens` tokens."""

    handle: int
    ranks: int
    seats: int  # Ranks × the most experts on one.
    groups: int
    top_k: int
    max_tokens: int
    hosts: int

    def _sections(self, tokens: int) -> tuple[int, int, int]:
        """Where a plan's visits start, where their slots' rows start, and where those end."""
        room = self.ranks * self.max_tokens
        visits = (_STARTS + 2 * self.groups + 3) // 4 * 4 + 4 * tokens
        return visits, visits + 4 * room, visits + (4 + self.top_k) * room

    def plan_words(self, tokens: int) -> int:
        return self._sections(tokens)[2] + (self.top_k * tokens if self.hosts > 1 else 0)

    def visits_in(self, plan: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
        """The list of visits, each starting with its source and token, and the rows by source, token and slot."""
        visits, rows, end = self._sections(tokens)
        return plan[visits:rows].view(-1, 4), plan[rows:end].view(self.ranks, -1, self.top_k)

    def groups_in(self, plan: Tensor) -> tuple[Tensor, Tensor]:
        """The starts and the counts."""
        middle = _STARTS + self.groups
        return plan[_STARTS:middle], plan[middle : middle + self.groups]

    def worst_case(self, max_tokens: int | None, align: int) -> int:
        rows = self.ranks * (self.max_tokens if max_tokens is None else max_tokens) * self.top_k
        most_groups = self.seats // self.ranks
        return rows if align == 1 else (rows + min(most_groups, rows) * (align - 1)) // align * align

    def route(self, tokens: int, capacity: int, max_tokens: int | None) -> tuple[int, int, int]:
        slots = (self.max_tokens if max_tokens is None else max_tokens) * self.top_k
        groups = max(self.groups, 1)
        return tokens, capacity, max((min(capacity, slots) + groups - 1) // groups, 1)


@functools.cache
def _order_tensors(device: torch.device) -> tuple[Tensor, Tensor]:
    order, back = (torch.zeros(1, dtype=torch.int32, device=device) for _ in range(2))
    for tensor in (order, back):
        # What mark_static_address does, so that CUDA graphs may change it, without importing the compiler.
        tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
    return order, back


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

    def __init__(self, sizes: tuple[int, ...], sms: int | None = None, training: bool = False) -> None:
        self.sizes = sizes
        self.sms = sms
        self.training = training
        self.votes = False
        self.polls: dict[str, Poll] = {}
        self.shares_gpu = False
        self.order: Tensor | None = None
        self.back: Tensor | None = None
        self.anchor: Tensor | None = None

    def connect(self, native: _C.Exchange, device: torch.device, group: _C.RankGroup, timeout: float) -> None:
        self.native = native
        self.device = device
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
        with torch.inference_mode(False):
            self.order, self.back = _order_tensors(device)
            self.anchor = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
        # The native destructor would wait for queued kernels with the GIL held.
        weakref.finalize(self, _close_unreachable, native)

    def make_polls(self, group: _C.RankGroup, timeout: float) -> dict[str, Poll]:
        kinds = ("dispatch", "combine", "moe")
        return {kind: Poll(kind, group, self.native, self.device, timeout) for kind in kinds}

    def renew(self) -> None:
        """Takes the present placement and hosts, under a new handle. What has the last one is void."""
        last, native = Sizes(*self.sizes), self.native
        _live.pop(last.handle, None)
        seats = last.ranks * max(map(len, native.placement))
        now = last._replace(
            handle=next(_handles), seats=seats, groups=len(native.local_experts), hosts=max(native.hosts) + 1
        )
        self.sizes = tuple(now)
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

    def arguments(
        self, kind: str, own: bool, sms: int | None, anchor: Tensor | None = None
    ) -> dict[str, Any]:
        """Those in FORWARD, for a call whose `own` inputs need gradients or not."""
        if self.shares_gpu:
            self._keep_backward_on_this_thread()
        wanted = self._wanted(kind, own) if torch.is_grad_enabled() else False
        if not own and wanted is not False:
            anchor = self.anchor
        order = {"order": self.order, "back": self.back}
        return {"exchange": self.sizes, **order, "anchor": anchor, "vote": own or bool(wanted), "sms": sms}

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


def endpoint_of(a: Arguments) -> Endpoint | None:
    """None if the exchange is local, or only a symbol in a graph being traced."""
    handle = a.exchange[0]
    return _live.get(handle) if isinstance(handle, int) else None


def native_exchange(a: Arguments, hidden: int, device: torch.device) -> _C.AnyExchange:
    handle, _, num_experts, _, top_k, tokens, _ = a.exchange
    if not handle:
        return _C.local_exchange(num_experts, top_k, hidden, tokens, device.index)
    if (endpoint := endpoint_of(a)) is None:
        raise ValueError(
            "This Exchange has been closed or collected, or has had exclude() or rebalance() called, since this "
            "graph was made. Run the forward pass again, on one that lasts until the backward pass."
        )
    return endpoint.native


def native_route(a: Arguments) -> tuple[Any, int, int, int]:
    _bridge.keep_for_current_stream(a.plan)
    return _bridge.view("the route's plan", a.plan), *a.route


class Collective(Operator):
    """An operator that a compiled graph never runs again, even inside a checkpoint: its peers might not."""

    def below_autograd(self, values: Results) -> Any:
        mode = get_proxy_mode()
        if mode is None:
            return super().below_autograd(values)
        last = next(iter(reversed(mode.tracer.graph.nodes)), None)
        results = super().below_autograd(values)
        for node in itertools.takewhile(lambda node: node is not last, reversed(mode.tracer.graph.nodes)):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return results

"""`Exchange.rebalance`, in the three steps that the native call goes through on all ranks together.

`_prepare` finds every tensor that depends on the placement and makes every check. `_fetch` gets the new experts, and
changes nothing. Only after the native switch does the endpoint commit the `Move`.
"""

import hashlib
from typing import Any

from torch import Tensor
from torch.utils import _pytree

from tokenyard import _bridge
from tokenyard._ops.endpoint import Endpoint
from tokenyard._rebalance.memory import is_plain, is_within, span_of, tensors_of
from tokenyard._rebalance.move import Move, geometry_of
from tokenyard._rebalance.replicas import all_optimizers
from tokenyard._rebalance.tracking import PlacementLists
from tokenyard._rebalance.transfers import Mover, bytes_per_expert, flatten
from tokenyard.placement import Placement, as_lists
from tokenyard.quantized import Quantized
from tokenyard.repacked import Repacked


def _like_view(view: Tensor, leaf: Tensor, other: Tensor) -> Tensor:
    """The part of `other`, such as a gradient, that `view` is of `leaf`."""
    if view is leaf:
        return other
    if not is_plain(other) or (other.shape, other.stride()) != (leaf.shape, leaf.stride()):
        raise ValueError(
            f"weights has a view of a parameter of shape {list(leaf.shape)}, whose gradient or optimiser state is "
            "laid out differently. Make each layer's experts a parameter of their own."
        )
    offset = other.storage_offset() + view.storage_offset() - leaf.storage_offset()
    return other.detach().as_strided(view.shape, view.stride(), offset)


class Rebalance:
    def __init__(self, endpoint: Endpoint, rank: int, hidden: int, weights: Any) -> None:
        self._endpoint, self._rank, self._hidden, self._weights = endpoint, rank, hidden, weights
        self._used = endpoint.used
        self._target: PlacementLists = []
        self._bad_placement: Exception | None = None

    def run(self, placement: Placement) -> Any:
        try:
            self._target = as_lists(placement)
        except (TypeError, ValueError) as error:
            # The peers hear of it from _prepare, which runs only for a valid placement.
            self._bad_placement, self._target = error, self._endpoint.native.placement
        context = _bridge.context(self._endpoint.device, None)
        try:
            self._endpoint.native.rebalance(self._target, self._prepare, self._fetch, context)
        finally:
            self._bad_placement = None
            self._endpoint.catch_up()
        return _pytree.tree_unflatten(map(self._move.result, self._leaves), self._structure)

    def _prepare(self) -> str:
        """Makes every check. Returns the names and values on which the ranks must agree."""
        if self._bad_placement is not None:
            raise self._bad_placement
        self._endpoint.move = None
        self._leaves, self._structure = flatten("weights", self._weights, numbers=True)
        given = [leaf for leaf in self._leaves if isinstance(leaf, Tensor | Quantized) and len(leaf.shape)]
        if not given and any(leaf is not None for leaf in self._leaves):
            raise TypeError(
                "weights has only scalars, but must have tensors that start with this rank's experts."
            )
        present = self._endpoint.native.placement
        source = self._source_of(given, present)
        self._mover = Mover(self._endpoint, self._rank, self._hidden, source)
        self._move = Move(self._used, self._target[self._rank])
        if not given:
            self._used.sample_all()
            return "weights 0"
        self._add("weights", given)
        if source is present:
            for tensor in self._move.tensors():
                self._used.require_current(tensor)
            self._used.look_for_unseen(present)
        counts = [len(given), *(self._add_weights_in_use() if source is present else [0, ""])]
        counts += self._add_training_state()

        stacks = self._move.stacks.values()
        self._transfers = self._mover.plan_move(self._target)
        for stack in stacks if len(self._move.experts) != len(source[self._rank]) else ():
            stack.allocate_resized(len(self._move.experts))
        repacked = [weight.layout for weight in self._move.quantized if isinstance(weight, Repacked)]
        layout = repr([source, [(stack.data.shape[1:], stack.data.dtype) for stack in stacks], repacked])
        return (
            "weights {} other_weights_in_use {}{} gradients {} optimizer_tensors {} ".format(*counts)
            + f"bytes_per_expert {sum(bytes_per_expert(stack.data) for stack in stacks)} "
            + f"order_and_types_of_weights {_digest(layout)}"
        )

    def _source_of(self, given: list[Tensor | Quantized], present: PlacementLists) -> PlacementLists:
        """The placement that `given` holds. Before its first call, a program may move its layers one at a time."""
        earlier = [self._used.earlier_placement(tensors_of(weight)[0]) for weight in given]
        if self._target == present and earlier and earlier[0] and earlier.count(earlier[0]) == len(earlier):
            return earlier[0]
        return present

    def _add(self, name: str, weights: list[Any]) -> None:
        for weight in weights:
            for data in tensors_of(weight):
                self._mover.check(name, data)
            self._move.add(weight)

    def _add_weights_in_use(self) -> tuple[int, str]:
        """Adds the weights that calls have used. Returns how many were not given, and a digest of which they are."""
        name, numbers = "a layer that has used this Exchange", []
        in_use = dict(self._used.in_use())
        quantized = {span_of(weight.data): weight for weight in self._used.quantized}
        for span, use in in_use.items():
            known = len(self._move.stacks)
            if span in quantized:
                self._add(name, [quantized[span]])
            tensor = use.tensor()
            if tensor is not None and (
                tensor.requires_grad
                or geometry_of(tensor) in self._move.stacks
                or not is_within(span, self._move.spans())
            ):
                self._add(name, [tensor])
                self._move.uses[id(tensor)] = use
            numbers += [use.number] * (len(self._move.stacks) > known)
        spans = self._move.spans()
        for span, use in in_use.items():
            if use.tensor() is None and not is_within(span, spans):
                raise ValueError(
                    f"weights lacks a tensor of shape {use.shape} that has been used with this Exchange. It is a "
                    "view of other memory, so it moves only if it is given. Give the weights of every layer."
                )
        return len(numbers), _digest(repr(numbers)) if numbers else ""

    def _add_training_state(self) -> tuple[int, int]:
        """Adds the weights' gradients and optimiser state. Returns how many tensors each has."""
        pairs = [(tensor, tensor if tensor.is_leaf else tensor._base) for tensor in self._move.tensors()]
        views = [(view, leaf) for view, leaf in pairs if leaf is not None and leaf.is_leaf]
        self._used.replicas.require_summed((leaf for _, leaf in views), "before rebalance()")
        gradients = [_like_view(view, leaf, leaf.grad) for view, leaf in views if leaf.grad is not None]
        trained = gradients or any(leaf.requires_grad for _, leaf in views)
        optimizers = all_optimizers() if trained else []
        states = []
        for view, leaf in views:
            holding = [one for one in optimizers if leaf in getattr(one, "state", ())]
            for optimizer in sorted(holding, key=lambda one: type(one).__name__):
                for _, state in sorted(optimizer.state[leaf].items(), key=lambda item: str(item[0])):
                    tensors = [one for one in _pytree.tree_leaves(state) if isinstance(one, Tensor)]
                    states += [_like_view(view, leaf, one) for one in tensors if one.ndim]
        self._add("a weight's .grad", gradients)
        self._add("an optimiser's state", states)
        return len(gradients), len(states)

    def _fetch(self) -> None:
        for stack in self._move.stacks.values():
            stack.arrived = self._mover.all_to_all(self._transfers, stack.data)
            if stack.resized is not None:
                stack.fill(stack.resized)
        self._endpoint.move = self._move


def _digest(text: str) -> str:
    return "#" + hashlib.sha256(text.encode()).hexdigest()[:12]

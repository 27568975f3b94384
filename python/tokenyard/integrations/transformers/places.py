"""Where the tensors that a checkpoint has for one expert parameter go in it, and the way back."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor


class Place(NamedTuple):
    """One projection of a layer's experts. A parameter has one, or one each for gate and up."""

    name: str  # Its plain weight's key. With `{}` there is a tensor for each expert, and without it one for all.
    projection: int = 0  # Which of the parameter's projections it is,
    projections: int = 1  # and how many there are.
    interleaved: bool = False  # Whether their rows alternate in the parameter.
    transposed: bool = False  # Whether a matrix is stored as `[k, n]`.
    flat: bool = False  # Whether all experts' rows are stored in one dimension.
    first: int = 0  # The number in the name of the layer's first expert.

    @property
    def is_numbered(self) -> bool:
        return "{}" in self.name

    def name_of(self, expert: int) -> str:
        return self.name.replace("{}", str(self.first + expert))

    def within(self, stack: Tensor) -> Tensor:
        """Its rows of `[experts, rows, ...]`, as a view."""
        if self.interleaved:
            return stack[:, self.projection :: self.projections]
        rows = stack.shape[1] // self.projections
        return stack[:, self.projection * rows : (self.projection + 1) * rows]

    def oriented(self, stack: Tensor) -> Tensor:
        """From `[experts, n, k]` to the stored orientation, or back."""
        return stack.mT if self.transposed and stack.ndim == 3 else stack


def split(places: Sequence[Place], stack: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The stored tensors of a plain `[experts, n, k]` weight or `[experts, n]` bias."""
    for place in places:
        part = place.oriented(place.within(stack))
        if place.is_numbered:
            yield from ((place.name_of(expert), one) for expert, one in enumerate(part))
        else:
            yield place.name, part.flatten(0, 1) if place.flat else part


def join(places: Sequence[Place], stack: Tensor, get: Callable[[str], Tensor]) -> None:
    """The reverse of `split`, into `stack`."""
    for place in places:
        part = place.oriented(place.within(stack))
        if place.is_numbered:
            for expert, one in enumerate(part):
                one.copy_(get(place.name_of(expert)))
        else:
            part.copy_(get(place.name).unflatten(0, part.shape[:2]) if place.flat else get(place.name))

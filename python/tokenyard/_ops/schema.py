"""Derives an operator's schema from the types of its arguments.

PyTorch's dispatcher takes a flat list of tensors and numbers. Here arguments come in *records*: dataclasses or
named tuples, whose fields may be records again. A field `rows` that has a field `scales` becomes the argument
`rows_scales`. A record that is None becomes None in all of its arguments, so its first field is never optional.
"""

from collections.abc import Iterator
from typing import Annotated, Any, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

_T = TypeVar("_T")

# A tensor that the operator changes in place.
Mutated: TypeAlias = Annotated[Tensor, "mutated"]
# A last field that the schema leaves out. Past the dispatcher it has its default.
EagerOnly: TypeAlias = Annotated[_T, "eager only"]
# Each field's name, with those of its own fields. torch.compile guards such plain tuples with one comparison.
Names: TypeAlias = tuple[tuple[str, "Names"], ...]

_TYPES = {
    Tensor: "Tensor",
    Mutated: "Tensor(a!)",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}


class Schema:
    """Of one type of record. `arguments` are as torch.library reads them, such as `Tensor? rows_scales`."""

    def __init__(self, record: Any, prefix: str = "", optional: bool = False) -> None:
        self.arguments: list[str] = []
        self.names: Names = ()
        self._record = record
        self._fields: list[Schema | None] = []
        hints = get_type_hints(record, include_extras=True)
        for name in record.__match_args__:
            kind, may_be_none = hints[name], type(None) in get_args(hints[name])
            if get_origin(kind) is Annotated and kind != Mutated:
                break
            kind = get_args(kind)[0] if may_be_none else kind
            inner = None if kind in _TYPES else Schema(kind, f"{prefix}{name}_", optional or may_be_none)
            mark = "?" if optional or may_be_none else ""
            self.arguments += inner.arguments if inner else [f"{_TYPES[kind]}{mark} {prefix}{name}"]
            self.names += ((name, inner.names if inner else ()),)
            self._fields.append(inner)

    def unflatten(self, values: Iterator[Any]) -> Any:
        fields = [next(values) if inner is None else inner.unflatten(values) for inner in self._fields]
        return None if fields[0] is None else self._record(*fields)


def flatten(record: object, names: Names) -> list[Any]:
    values = []
    for name, inner in names:
        value = None if record is None else getattr(record, name)
        if inner:
            values += flatten(value, inner)
        else:
            values.append(value)
    return values

"""Lets PyTorch see the tensors inside the package's own types."""

from typing import Any

from torch.utils import _pytree


def register(cls: type, children: tuple[str, ...], constants: tuple[str, ...] = ()) -> None:
    """A child that is None counts as a constant, so that every leaf is a tensor."""

    def flatten_with_keys(instance: object) -> tuple[list[tuple[Any, Any]], Any]:
        present = tuple(name for name in children if getattr(instance, name) is not None)
        values = tuple(getattr(instance, name) for name in constants)
        return [(_pytree.GetAttrKey(name), getattr(instance, name)) for name in present], (present, values)

    def flatten(instance: object) -> tuple[list[Any], Any]:
        keyed, context = flatten_with_keys(instance)
        return [child for _, child in keyed], context

    def unflatten(leaves: Any, context: Any) -> object:
        instance: object = object.__new__(cls)
        present, values = context
        given = dict(zip((*present, *constants), (*leaves, *values), strict=True))
        for name in (*children, *constants):
            object.__setattr__(instance, name, given.get(name))
        return instance

    _pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        serialized_type_name=f"tokenyard.{cls.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )

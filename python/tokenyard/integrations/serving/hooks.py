"""Checks that an engine still has what a back end hooks into, and says which layers stay with the engine."""

import functools
import importlib.metadata
import inspect
import logging
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tokenyard.integrations.layouts import Unsupported

_Mixin = TypeVar("_Mixin")


class Engine:
    """An inference engine, as it is installed.

    Args:
        name: For messages.
        package: Its distribution's name.
        tested: The versions that the back end was tested with, such as `"0.36"`.
        switch: The environment variable that turns the back end on.
        logger: One that the engine's users see.
    """

    def __init__(
        self, name: str, package: str, tested: Sequence[str], switch: str, logger: logging.Logger
    ) -> None:
        self.name, self.package, self.tested, self.switch, self.logger = name, package, tested, switch, logger
        self._logged: set[str] = set()

    @functools.cached_property
    def version(self) -> str:
        return importlib.metadata.version(self.package)

    def require(self, hooks: Mapping[str, Sequence[str]]) -> None:
        """Raises if a hook has moved, and warns if none has but the version is untested.

        Args:
            hooks: For each `"module:name"`, the parameters that it must have, if it is a function or a class.
        """
        tested = " and ".join(self.tested)
        moved = [problem for path, names in hooks.items() if (problem := _problem(path, names))]
        if moved:
            raise RuntimeError(
                f"tokenyard cannot run in {self.name} {self.version}: {'; '.join(moved)}. It was tested with "
                f"{self.name} {tested}. Install that version or a newer tokenyard, or unset {self.switch}."
            )
        if ".".join(self.version.split(".")[:2]) not in self.tested:
            self.logger.warning(
                "tokenyard was tested with %s %s, and this is %s. Its hooks are all there.",
                self.name,
                tested,
                self.version,
            )

    def log_once(self, level: int, message: str, *, about: str = "") -> None:
        """Layers are alike, so each message is logged for the first of them, which `about` names."""
        if message not in self._logged:
            self._logged.add(message)
            self.logger.log(level, message.replace("{layer}", about))

    def decline(self, layer: str, why: Unsupported) -> None:
        message = (
            f"tokenyard leaves {{layer}} and any layers like it on {self.name}'s own kernel, because {why}."
        )
        self.log_once(logging.WARNING, message, about=layer)

    def accept(self, layer: str, layout: str, how: str) -> None:
        message = f"tokenyard runs {{layer}} and any layers like it, with {layout} weights and {how}."
        self.log_once(logging.INFO, message, about=layer)

    @staticmethod
    def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """From now on, a call of `owner.name` goes to `wrapper`, with the original function as its first argument."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)


@functools.cache
def _subclass(bases: tuple[type, ...]) -> type:
    return type(bases[-1].__name__, bases, {})


def overridden(original: object, mixin: type[_Mixin], **attributes: object) -> _Mixin:
    """A copy of `original`, in a subclass of the same name in which `mixin` comes first."""
    bases: Any = mixin, original.__class__
    copy: _Mixin = object.__new__(_subclass(bases))
    vars(copy).update(vars(original), **attributes)
    return copy


def _problem(path: str, parameters: Sequence[str]) -> str | None:
    try:
        hook = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        return f"{path} is missing ({error})"
    missing = [name for name in parameters if name not in inspect.signature(hook).parameters]
    return f"{path} has no parameter {missing[0]!r}" if missing else None

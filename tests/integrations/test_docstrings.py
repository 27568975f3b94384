"""Every public function, class and method has a docstring that names each of its parameters."""

import inspect
import re
from typing import Protocol

import pytest

import tokenyard
from tokenyard import engine
from tokenyard.integrations import transformers


def public_callables(module):
    """Each one's name, the function that has its parameters, and its docstring. A property has no parameters."""
    for name in module.__all__:
        found, label = getattr(module, name), f"{module.__name__}.{name}"
        if not inspect.isclass(found):
            if callable(found):
                yield label, found, found.__doc__
            continue
        members = {key: getattr(value, "__func__", value) for key, value in vars(found).items()}
        constructor = None if Protocol in found.__bases__ else members.get("__new__", members.get("__init__"))
        yield label, constructor, found.__doc__ and f"{found.__doc__} {constructor.__doc__}"
        for key, member in members.items():
            if not key.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                yield f"{label}.{key}", member, member.__doc__


def left_out(function, docstring):
    if not docstring:
        return ["a docstring"]
    names = inspect.signature(function).parameters if inspect.isfunction(function) else ()
    described = [name for name in names if name not in ("self", "cls") and not name.startswith("_")]
    # In `backticks`, or among the names before a colon in an Args section.
    marked = " ".join(re.findall(r"`[^`]*`|^\s*[\w*]+(?:,\s+\w+)*:", docstring, re.MULTILINE))
    return [name for name in described if not re.search(rf"\b{name}\b", marked)]


@pytest.mark.parametrize("module", [tokenyard, engine, transformers], ids=lambda module: module.__name__)
def test_docstrings_name_every_parameter(module):
    found = {label: left_out(*rest) for label, *rest in public_callables(module)}
    assert found
    assert {label: names for label, names in found.items() if names} == {}


def test_parameter_that_is_only_a_word_of_the_text_is_not_named():
    assert left_out(lambda x, out, sms: None, "Sends `x` out.\n\nArgs:\n    sms: The most.") == ["out"]

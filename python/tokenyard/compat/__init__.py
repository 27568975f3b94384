"""Stand-ins for DeepEP and DeepGEMM. They can be imported only once their folder is on the path."""

import importlib.util
from pathlib import Path


def path() -> Path:
    """The folder that holds `deep_ep` and `deep_gemm`."""
    return Path(__file__).with_name("modules")


def is_stand_in(name: str) -> bool:
    """Whether importing `name` would give a stand-in, from this installation of tokenyard or another."""
    found = importlib.util.find_spec(name)
    origin = Path(found.origin or "") if found else Path()
    return origin.resolve().match(f"tokenyard/compat/modules/{name}/__init__.py")

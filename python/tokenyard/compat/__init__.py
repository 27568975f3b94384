"""Stand-ins for DeepEP and DeepGEMM. They can be imported only once their folder is on the path."""

from pathlib import Path


def path() -> Path:
    """The folder that holds `deep_ep` and `deep_gemm`."""
    return Path(__file__).with_name("modules")

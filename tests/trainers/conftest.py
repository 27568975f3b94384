import importlib.util
import multiprocessing.forkserver

import pytest
import torch

# The trainers have an environment of their own. `make test-trainers` fails if it finds no test.
if importlib.util.find_spec("torchtitan") is None or importlib.util.find_spec("megatron") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def _preload():
    """Each run has new ranks. They are forked from a process that has imported the trainers, which is slow."""
    if torch.cuda.is_available():
        return  # A trainer's import may start CUDA, which a fork does not survive.
    multiprocessing.forkserver.set_forkserver_preload(
        [
            "pytest",
            "hypothesis.strategies",
            "tokenyard",
            "torchtitan.trainer",
            "megatron.training.training",
            "torchtitan_recipes.tests.models.deepseek_v3",
        ]
    )
    multiprocessing.forkserver.ensure_running()

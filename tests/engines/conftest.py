import importlib.util
import os

import torch

# The engines have environments of their own. `make test-vllm` fails if it finds no test.
collect_ignore_glob = [
    f"test_{engine}*.py" for engine in ("vllm", "sglang") if importlib.util.find_spec(engine) is None
]

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_USE_TOKENYARD="1")
if not torch.cuda.is_available():
    # The makers' wheel is for CUDA, but its Python runs on the CPU too.
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"

"""What the tests of sharded models share: a float32 model for either back end, batches, and comparisons."""

import torch

from support.small_models import CONFIGS, make_model
from tokenyard.integrations.transformers import shard_experts

_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def plain_model(kind, device, seed=1, **changes):
    """A GPU rounds to float16, which could change a token's experts. So there every token takes them all."""
    if device == "cuda":
        changes["num_experts_per_tok"] = next(
            CONFIGS[kind][name] for name in _COUNTS if name in CONFIGS[kind]
        )
    return make_model(kind, seed, num_hidden_layers=2, initializer_range=0.1, **changes).to(device)


def sharded_model(kind, device, group, seed=1, timeout=60.0, **changes):
    return shard_experts(plain_model(kind, device, seed, **changes), group, max_tokens=16, timeout=timeout)


def tokens(index, device):
    """Some have more than max_tokens."""
    generator = torch.Generator().manual_seed(index)
    return torch.randint(1, 200, (1, 5 + 7 * (index % 4)), generator=generator).to(device)


def precision(device):
    return torch.autocast(device, torch.float16, enabled=device == "cuda")


def loss(model, index, device):
    with precision(device):
        return model(tokens(index, device), labels=tokens(index, device)).loss


@torch.no_grad()
def logits(model, index, device):
    with precision(device):
        return model(tokens(index, device)).logits[0].float()


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu().clone()


def weights(model):
    return {name: whole(parameter) for name, parameter in model.named_parameters()}


def assert_near(found, expected, device, name=""):
    """Slice by slice along the first dimension: each expert, or each token."""
    found, expected = (tensor.detach().cpu().reshape(len(tensor), -1) for tensor in (found, expected))
    bounds = expected.norm(dim=1) + expected.norm(dim=1).mean()
    errors = (found - expected).norm(dim=1)
    assert (errors <= (2e-2 if device == "cuda" else 1e-3) * bounds + 1e-7).all(), (name, errors / bounds)


def assert_same_steps(model, plain, start, device):
    """Both have moved equally from the weights `start`."""
    found, expected = weights(model), weights(plain)
    assert found.keys() == expected.keys()
    for name in found:
        assert_near(found[name] - start[name], expected[name] - start[name], device, name)

"""Bias-based balancing: after each step, every router's bias moves towards the experts that got few tokens."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tokenyard.training.module import MoE


@torch.no_grad()
def update_router_biases(model: nn.Module, group: dist.ProcessGroup | None) -> dict[str, Tensor]:
    """Moves the bias of every `MoE` that has a `bias_rate`. Every rank calls it, after the optimiser's step.

    An expert's bias rises by `bias_rate` if it got fewer slots than the mean, and falls if it got more.

    Args:
        model: An `MoE`, or a module that contains some.
        group: All the ranks that train these layers, on different tokens. None stands for a single process.

    Returns:
        By each layer's name, `[num_experts]` int64: the slots that all ranks gave each expert since the last call.
    """
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, MoE) and layer.router.bias_rate
    }
    if not layers:
        raise ValueError(f"model is a {type(model).__name__} that has no MoE with a bias_rate.")
    ranks = [] if group is None else dist.get_process_group_ranks(group)
    for name, layer in layers.items():
        if not set(layer._ranks) <= set(ranks):
            raise ValueError(
                f"group has ranks {ranks}, but {name or 'the layer'} is sharded over ranks {layer._ranks}. "
                "Pass the group of all the ranks that train it."
            )
    counts = [layer.router.take_counts() for layer in layers.values()]
    totals = torch.cat(counts).long()
    if group is not None:
        dist.all_reduce(totals, group=group)
    loads = dict(zip(layers, totals.split([len(one) for one in counts]), strict=True))
    for name, load in loads.items():
        router = layers[name].router
        assert router.bias is not None
        router.bias.add_((load.sum() - len(load) * load).sign(), alpha=router.bias_rate)
    return loads

"""Sharded experts under DDP and FSDP2, which look after the other parameters.

Both must leave the experts alone, since each rank has its own. If the wrapper spans several expert groups, the ranks
that hold the same experts are *replicas*, and average their gradients here.
"""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tokenyard.shards import optimizers
from tokenyard.shards.coordinator import Coordinator
from tokenyard.shards.tensor import ExpertShard


class _Replicas:
    """The ranks under one DDP or FSDP wrapper that hold this rank's experts. `group` is None if there is no other."""

    def __init__(self, coordinator: Coordinator, ranks: list[int], wrapper: str) -> None:
        if coordinator.process_group is None:
            raise ValueError(
                f"{wrapper} needs experts that are sharded over a torch.distributed process group."
            )
        own = dist.get_process_group_ranks(coordinator.process_group)
        if not set(own) <= set(ranks) or len(ranks) % len(own):
            raise ValueError(
                f"The experts are sharded over ranks {own} and {wrapper} spans ranks {ranks}, but it must span "
                "whole expert groups of one size."
            )
        self.group: dist.ProcessGroup | None = None
        self.synchronised = True
        if len(own) == len(ranks):
            return
        everyone: Any = dist.group.WORLD if len(ranks) == dist.get_world_size() else _new_group(ranks)
        groups: list[Any] = [None] * len(ranks)
        dist.all_gather_object(groups, own, everyone)
        if any(len(other) != len(own) for other in groups):
            raise ValueError(f"{wrapper} spans the expert groups {groups}, but they must have one size.")
        self.group = _new_group(sorted({other[coordinator.rank] for other in groups}))

    def note_forward(self, wrapper: DistributedDataParallel, arguments: object) -> None:
        self.synchronised = wrapper.require_backward_grad_sync

    def broadcast(self, shards: list[ExpertShard]) -> None:
        """Replicas start from the same weights, as DDP's own parameters do."""
        for shard in shards if self.group else ():
            if shard._local.numel():
                with shard._coordinator.changing(shard.device, values=False):
                    values = shard._local.contiguous()
                    dist.broadcast(values.view(torch.uint8), group=self.group, group_src=0)
                    shard._local.copy_(values)


def _new_group(ranks: list[int]) -> Any:
    return dist.new_group(ranks, use_local_synchronization=True)


def _average_gradient(parameter: Tensor) -> None:
    """What earlier backward passes accumulated is the same on all replicas, or was deferred by no_sync()."""
    replicas = getattr(parameter, "_replicas", None)
    if replicas and replicas.group and replicas.synchronised and isinstance(parameter.grad, ExpertShard):
        grad = parameter.grad._local
        if grad.numel():
            dist.all_reduce(grad.div_(replicas.group.size()), group=replicas.group)


def _set_up_replicas(shards: list[ExpertShard], ranks: list[int], wrapper: str) -> list[_Replicas]:
    """Gives the replicas among `ranks` the same `shards`, and hooks that average their gradients."""
    coordinators = dict.fromkeys(shard._coordinator for shard in shards)
    found = {coordinator: _Replicas(coordinator, ranks, wrapper) for coordinator in coordinators}
    for coordinator, replicas in found.items():
        own = [shard for shard in shards if shard._coordinator is coordinator]
        replicas.broadcast(own)
        for shard in own:
            if shard.is_floating_point() and shard.itemsize > 1 and not hasattr(shard, "_replicas"):
                # A frozen parameter takes no hook, but may be trained later.
                trained = shard.requires_grad
                shard.requires_grad_(True).register_post_accumulate_grad_hook(_average_gradient)
                shard.requires_grad_(trained)
            shard._replicas = replicas  # type: ignore[attr-defined]
    return list(found.values())


def _on_submodule(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """A hook that sees DDP or FSDP1 take a module, which they do before they broadcast any of its parameters."""
    if module is None or not (isinstance(parent, DistributedDataParallel) or name == "_fsdp_wrapped_module"):
        return
    named = module.named_parameters(remove_duplicate=False)
    shards = {name: parameter for name, parameter in named if isinstance(parameter, ExpertShard)}
    if not shards:
        return
    wrapper: Any = parent
    ranks = dist.get_process_group_ranks(wrapper.process_group)
    if not isinstance(parent, DistributedDataParallel):  # FSDP1, whose hybrid form spans the world.
        spanned = list(range(dist.get_world_size())) if "_inter_node_pg" in vars(wrapper) else ranks
        _set_up_replicas(list(shards.values()), spanned, "FSDP")
        return
    parent.parameters_to_ignore.update(shards)
    for replicas in _set_up_replicas(list(shards.values()), ranks, "DDP"):
        parent.register_forward_pre_hook(replicas.note_forward)
    plain = [one for one in module.parameters() if not isinstance(one, ExpertShard)]
    if not any(one.requires_grad for one in plain):
        _disable_reduction(parent, plain)


def _disable_reduction(wrapper: Any, frozen: list[nn.Parameter]) -> None:
    """Only the experts are trained. DDP refuses to have nothing to reduce, unless all its reductions are delayed."""
    for parameter in frozen:
        dist.broadcast(parameter.detach(), group=wrapper.process_group, group_src=0)
    wrapper._delay_all_reduce_params, wrapper._lazy_init_ran = [None], True
    wrapper._register_delay_all_reduce_hook = lambda **_: setattr(
        wrapper, "_delay_all_reduce_all_params", True
    )


def hide_from_fsdp(module: nn.Module) -> None:
    """`fully_shard` passes over a module that another kind of parallelism has registered."""
    from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem

    vars(module).setdefault(REGISTRY_KEY, {})["replicate"] = RegistryItem()


_under_fsdp: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def follow_fsdp(block: nn.Module) -> None:
    """Sets up replicas if `block` is under FSDP2, which has no hook that says when it takes a model, or its mesh."""
    if block in _under_fsdp or not getattr(block, "_is_fsdp_managed_module", False):
        return
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    # Parents have more modules than their children.
    managed: list[Any] = [module for module in _module_state_mapping if isinstance(module, FSDPModule)]
    wrapped = [module for module in managed if block in module.modules()]
    wrapped.sort(key=lambda module: len(list(module.modules())))
    meshes = [group.mesh_info.mesh for one in wrapped if (group := one._get_fsdp_state()._fsdp_param_group)]
    if not meshes:
        return
    shards = [parameter for parameter in wrapped[-1].parameters() if isinstance(parameter, ExpertShard)]
    _set_up_replicas(shards, sorted(meshes[0].mesh.flatten().tolist()), "FSDP")
    _under_fsdp.update(wrapped[-1].modules())


@functools.cache
def install_hooks() -> None:
    """For when a process first shards a model. They do nothing for other models."""
    register_module_module_registration_hook(_on_submodule)
    register_optimizer_step_pre_hook(optimizers.before_step)
    register_optimizer_step_post_hook(optimizers.after_step)

"""Makes a request for `experts_implementation="tokenyard"` either run tokenyard or raise.

transformers accepts any registered name for any model, and has no hook that tells an implementation of a request.
So `check_requests` wraps the three methods that take one. They behave as before for every other implementation.
"""

import functools
import inspect
from contextvars import ContextVar
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from tokenyard.integrations.transformers.families import adapt, adaptable, adapted
from tokenyard.integrations.transformers.modules import expert_modules, require_supported
from tokenyard.integrations.transformers.quantized import protect_quantized

_NAME = "tokenyard"
_is_loading = ContextVar("is_loading", default=False)


def _asked_of(model: Any, name: str, request: dict[str, Any]) -> Any:
    """What `request`, which has an entry for each sub-configuration, asks of the module `name`."""
    asked, module = request[""], model
    for step in name.split("."):
        module = getattr(module, step)
        for key in request.keys() & model.config.sub_configs.keys():
            if getattr(module, "config", model) is getattr(model.config, key):
                asked = request[key]
    return asked


def _follow(model: Any, request: dict[str, Any]) -> None:
    """transformers changes the implementation only of the families that it knows to have the interface."""
    for name, module in adapted(model):
        module.config._experts_implementation_internal = _asked_of(model, name, request)


def _accept(model: Any, request: dict[str, Any], may_lack_experts: bool = False) -> None:
    if _NAME not in request.values():
        return
    if any(_asked_of(model, name, request) == _NAME for name, _, _ in adaptable(model)):
        adapt(model)
    _follow(model, request)
    kind = type(model).__name__
    found = {name: own for name, own in expert_modules(model) if _asked_of(model, name, request) == _NAME}
    if not found and not may_lack_experts:
        raise ValueError(
            f'{kind} has no expert modules that experts_implementation="{_NAME}" could run. Leave the option out.'
        )
    for name, module in found.items():
        require_supported(f"{kind}'s {name}", module)
        # A sharded module runs tokenyard whatever its configuration says.
        if module.config._experts_implementation != _NAME and not hasattr(module, "tokenyard_layer"):
            raise ValueError(
                f"{kind}'s {name} ({type(module).__name__}) has a configuration of its own, which "
                f'experts_implementation="{_NAME}" does not reach. Use shard_experts(model, None, max_tokens=...).'
            )
    protect_quantized(model)


def _is_part_of_another(model: Any) -> bool:
    """Whether another model's constructor is building this one, as it builds a vision tower."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(builder, PreTrainedModel) and builder is not model:
            return True
    return False


def check_requests() -> None:
    base: Any = PreTrainedModel
    plain_post_init, plain_set = base.post_init, base.set_experts_implementation
    plain_load = base.from_pretrained.__func__

    @functools.wraps(plain_post_init)
    def post_init(self: Any, *args: Any, **kwargs: Any) -> None:
        plain_post_init(self, *args, **kwargs)
        request = self.get_experts_implementation()
        # transformers loads into a family's own modules, so those are replaced afterwards.
        if _NAME in request.values() and not (_is_loading.get() and any(adaptable(self))):
            _accept(self, request, may_lack_experts=_is_part_of_another(self))

    @functools.wraps(plain_set)
    def set_experts_implementation(self: Any, experts_implementation: Any) -> None:
        current = self.get_experts_implementation()
        if isinstance(experts_implementation, dict):
            request = current | experts_implementation
        else:
            request = dict.fromkeys(current, experts_implementation)
        if _NAME not in request.values():
            plain_set(self, experts_implementation)
            _follow(self, request)
            return
        configs = [getattr(module, "config", None) for module in self.modules()]
        before = [(own, own._experts_implementation) for own in configs if isinstance(own, PreTrainedConfig)]
        plain_set(self, experts_implementation)
        try:
            _accept(self, request)
        except ValueError:
            for config, implementation in before:
                config._experts_implementation_internal = implementation
            raise

    @functools.wraps(plain_load)
    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        token = _is_loading.set(True)
        try:
            result = plain_load(cls, *args, **kwargs)
        finally:
            _is_loading.reset(token)
        model = result[0] if isinstance(result, tuple) else result
        # A quantiser replaces modules after the constructor has run.
        _accept(model, model.get_experts_implementation(), may_lack_experts=True)
        return result

    base.post_init, base.set_experts_implementation = post_init, set_experts_implementation
    base.from_pretrained = classmethod(from_pretrained)

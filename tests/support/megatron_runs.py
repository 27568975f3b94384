"""Megatron's own `pretrain`, on a small GPT with experts."""

import contextlib
import copy
import functools
import re
import sys

import torch
from megatron.core.enums import ModelType
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.training import global_vars, initialize, training
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args

import tokenyard.trainers.megatron
from support.trainers import RANKS, TEXT

NAME, LENGTH, EXPERTS = "megatron", 64, 8
ARGUMENTS = f"""
    --num-layers 2 --ffn-hidden-size 128 --hidden-size 128 --num-attention-heads 2
    --seq-length {LENGTH} --max-position-embeddings {LENGTH}
    --num-experts {EXPERTS} --moe-router-topk 3 --moe-ffn-hidden-size 64 --moe-shared-expert-intermediate-size 64
    --moe-token-dispatcher-type alltoall --moe-router-dtype fp32 --moe-aux-loss-coeff 1e-3 --swiglu
    --disable-bias-linear --attention-dropout 0 --hidden-dropout 0 --bf16 --transformer-impl local
    --tokenizer-type NullTokenizer --vocab-size 256 --micro-batch-size 1 --global-batch-size {2 * RANKS}
    --lr 3e-3 --lr-decay-style constant --eval-iters 0 --eval-interval 1000 --log-interval 1000 --num-workers 0
    --use-distributed-optimizer --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-persist-layer-norm
    --no-bias-swiglu-fusion --no-bias-dropout-fusion --no-rope-fusion --no-one-logger
""".split()


class _Inert:
    """A stream or an event, of which the CPU needs none."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        return _Inert


def _without_cuda(function):
    def on_cpu(value):
        return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*map(on_cpu, args), **{name: on_cpu(value) for name, value in kwargs.items()})

    return call


def use_cpu():
    """Megatron names CUDA throughout. Here those names lead to the CPU, and nothing is compiled."""
    torch.compiler.set_stance("force_eager")
    for name in (
        "arange",
        "empty",
        "full",
        "ones",
        "rand",
        "randn",
        "tensor",
        "zeros",
        "as_tensor",
        "randint",
    ):
        setattr(torch, name, _without_cuda(getattr(torch, name)))
    torch.Tensor.to = _without_cuda(torch.Tensor.to)
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    torch.Tensor.record_stream = lambda *_: None
    kind = torch.Tensor.type
    torch.Tensor.type = lambda self, *args: kind(self, *args) if args else kind(self).replace(".", ".cuda.")
    dispatchers = sys.modules["megatron.core.transformer.moe.token_dispatcher"]
    dispatchers.maybe_move_tensor_to_cpu = lambda value, as_numpy=False, **_: (
        value.numpy() if as_numpy and torch.is_tensor(value) else value
    )
    torch.accelerator.current_accelerator = lambda *_, **__: None
    cuda = torch.cuda
    cuda.current_device, cuda.device_count = lambda: "cpu", lambda: 1
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = _Inert
    cuda.stream = lambda _: contextlib.nullcontext()
    cuda.synchronize = cuda.set_device = cuda.empty_cache = lambda *_: None
    cuda.is_current_stream_capturing = lambda: False
    cuda.manual_seed = torch.default_generator.manual_seed
    cuda.get_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    random = sys.modules["megatron.core.tensor_parallel.random"]
    random._get_cuda_rng_state = cuda.get_rng_state
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    training.set_jit_fusion_options = training.warmup_training_kernels = lambda *_, **__: None


def allow_resuming_with_torch_adam():
    """Without Transformer Engine, the distributed optimiser asks for Adam's state before it has loaded any.

    It then gives all parameters one tensor for their count of steps, which each would advance.
    """
    state_dict, load_state_dict = DistributedOptimizer.state_dict, DistributedOptimizer.load_state_dict

    def with_state(self):
        for group in () if self.optimizer.state else self.optimizer.param_groups:
            for parameter in group["params"]:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state[parameter] = {"step": torch.tensor(0.0), **moments}
        return state_dict(self)

    def with_own_counts(self, state):
        load_state_dict(self, state)
        for own in self.optimizer.state.values():
            own["step"] = own["step"].clone()

    DistributedOptimizer.state_dict, DistributedOptimizer.load_state_dict = with_state, with_own_counts


def _fuse_gradients():
    """Megatron's own linears would need Apex for it."""
    from tokenyard.trainers.megatron.experts import NativeExperts

    initialise = NativeExperts.__init__

    def with_fusion(self, *args, **kwargs):
        initialise(self, *args, **kwargs)
        self.config = copy.copy(self.config)
        self.config.gradient_accumulation_fusion = True

    NativeExperts.__init__ = with_fusion


def _datasets(samples):
    windows = torch.frombuffer(bytearray(TEXT), dtype=torch.uint8).unfold(0, LENGTH + 1, 1)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(windows[order[: samples[0]]].long()), None, None


_datasets.is_distributed = True


def _forward(batches, model):
    text = next(batches)[0].cuda()
    positions = torch.arange(LENGTH, device=text.device)[None]
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=text.device).triu(1)

    def loss(losses):
        total, count = (
            losses.float().sum(),
            torch.tensor(losses.numel(), dtype=torch.int32, device=text.device),
        )
        return total, count, {"lm loss": torch.stack([total.detach(), count])}

    return model(text[:, :-1], positions, mask, labels=text[:, 1:]), loss


def _gradients(model):
    """Under the names of Megatron's own experts."""
    for buffer in (*model.buffers, *model.expert_parallel_buffers):
        for bucket in buffer.buckets:  # A rank has reduced only its own part.
            group = buffer.data_parallel_group
            parts = list(bucket.grad_data.chunk(group.size()))
            torch.distributed.all_gather(parts, parts[group.rank()].clone(), group=group)
    found = {}
    for name, parameter in model.named_parameters():
        grad = parameter.main_grad.to("cpu", copy=True)
        if stacked := re.fullmatch(r"(.*\.experts)\.(gate_up|down)", name):
            linear = "linear_fc1" if stacked[2] == "gate_up" else "linear_fc2"
            found |= {
                f"{stacked[1]}.local_experts.{n}.{linear}.weight": one.clone() for n, one in enumerate(grad)
            }
        else:
            found[name] = grad
    return found


def train(run, device):
    if device == "cpu":
        use_cpu()
    # The wheel has no Makefile for the helpers of Megatron's own data sets.
    training.initialize_megatron = functools.partial(
        initialize.initialize_megatron, allow_no_cuda=device == "cpu", skip_dependency_compilation=True
    )
    if run.native is not None:
        tokenyard.trainers.megatron.enable(**run.native)
    sys.argv[1:] = [*ARGUMENTS, "--train-iters", str(run.steps), "--seed", str(run.seed), *run.more]
    sys.argv += [
        "--expert-model-parallel-size",
        str(run.expert_ranks),
        "--moe-layer-freq",
        f"[{run.expert_layers - 1},1]",
    ]
    sys.argv += ["--distributed-backend", "gloo" if device == "cpu" else "nccl"]
    if run.save:
        sys.argv += ["--save", str(run.save[0]), "--save-interval", str(run.save[1])]
    if run.load:
        allow_resuming_with_torch_adam()
        sys.argv += ["--load", str(run.load), "--ckpt-step", str(run.steps // 2)]
    losses, grads = [], {}

    class Notes(training.Callback):
        def on_train_step_end(self, context):
            losses.append(context.loss_dict["lm loss"].item())
            grads.update({} if grads else _gradients(context.model[0]))

    if run.fuses_gradients:
        _fuse_gradients()

    config = pretrain_cfg_container_from_args(parse_and_validate_args())
    config.data.dataloader.pin_memory = False
    global_vars.set_run_config(config)
    training.pretrain(config, _datasets, ModelType.encoder_or_decoder, _forward, callbacks=[Notes()])
    return losses, grads

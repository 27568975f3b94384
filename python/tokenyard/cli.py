"""The `tokenyard` command."""

import argparse
import dataclasses
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from tokenyard import __version__, bench, compat, demo, doctor, report
from tokenyard.bench import cpu_layer, layer_cells, vllm_engine, vllm_models
from tokenyard.bench.peers import PEERS
from tokenyard.doctor import cluster
from tokenyard.models import MODELS

_DEVICES = ("auto", "cpu", "cuda")
_REPORT = Path("tokenyard-cluster.txt")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"is {text!r}, but must be a whole number of at least 1")
    return int(text)


def _require(package: str, what: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise RuntimeError(f"{what} needs {package}. Run `pip install {package}`.")


def _selection(args: argparse.Namespace) -> layer_cells.Selection | None:
    options = {field.name: getattr(args, field.name) for field in dataclasses.fields(layer_cells.Selection)}
    given = {name: values for name, values in options.items() if values is not None}
    if args.cases:
        raise ValueError("--cases is only for `vllm`.")
    if given and (args.what, args.device) != ("layer", "cuda"):
        raise ValueError(
            f"--{next(iter(given))} is only for `layer` on a GPU, where it chooses a part of the table."
        )
    return layer_cells.Selection(**given) if given else None


def _cluster_options(args: argparse.Namespace) -> cluster.Options | None:
    if args.cluster:
        return cluster.Options(args.report or _REPORT, args.paths or cluster.PATHS, args.tokens or ())
    if args.report or args.paths or args.tokens:
        raise ValueError("--report, --paths and --tokens are only for --cluster.")
    return None


def _bench_vllm(args: argparse.Namespace) -> bool:
    if args.device == "cpu" or args.models or args.formats or args.routings or args.tokens:
        raise ValueError("vllm runs only on a GPU, and only --cases and --peers choose a part of it.")
    return vllm_engine.run(args.output, args.cases, args.peers)


def _bench(what: str, device: str, output: Path, selection: layer_cells.Selection | None) -> bool:
    if device == "cpu":
        if what != "layer":
            raise ValueError(f"{what} runs only on a GPU. The benchmark for the CPU is `layer`.")
        _require("transformers", "the comparison")
        return cpu_layer.run()
    if not torch.cuda.is_available():
        raise RuntimeError("it needs a GPU, and PyTorch sees none.")
    if what in bench.PLOTS:
        _require("matplotlib", "its plot")
    return bench.run(what, output, selection)


def _parser() -> argparse.ArgumentParser:
    about = "Expert-parallel mixture-of-experts layers."
    parser = argparse.ArgumentParser(prog="tokenyard", description=about)
    parser.add_argument("--version", action="version", version=f"tokenyard {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, about: str) -> Callable[..., object]:
        return commands.add_parser(name, help=about, description=about).add_argument

    add = command(
        "demo",
        "run a real model's layer on several ranks, with random weights, and check it against plain PyTorch",
    )
    models = f"one of {', '.join(MODELS)} (default: %(default)s)"
    add("--model", type=str.lower, choices=MODELS, default="qwen3-30b", metavar="NAME", help=models)
    add("--ranks", type=_positive, help="default: one for each GPU if there are several, or else 4")
    add("--tokens", type=_positive, help="on each rank (default: 4096 on a GPU, 64 on the CPU)")
    add("--device", choices=_DEVICES, default="auto", help="default: cuda if it can run")
    inner = "an expert's inner width, to fit a large model (default: the model's)"
    add("--inner", type=_positive, help=inner)

    add = command(
        "doctor",
        "check the devices, kernels and links, alone or under torchrun or srun, and exit with 1 if anything is wrong",
    )
    add("--device", choices=_DEVICES, default="auto", help="default: cuda if PyTorch sees a GPU")
    add("--timeout", type=_positive, default=60, metavar="SECONDS", help="for any one wait (default: 60)")
    everything = "also check and time every kind of window and link, beside DeepEP, and write a report"
    add("--cluster", action="store_true", help=everything)
    add("--report", type=Path, metavar="FILE", help=f"of --cluster (default: {_REPORT})")
    paths = f"of --cluster, run only these: {', '.join(cluster.PATHS)}"
    add("--paths", nargs="+", choices=cluster.PATHS, metavar="NAME", help=paths)
    add(
        "--tokens",
        nargs="+",
        type=_positive,
        metavar="N",
        help="of --cluster, each rank's (default: 8 128 4096)",
    )

    about = "say from a model's configuration whether it loads, each rank's memory, and each layer's kernels"
    add = command("plan", about)
    add("model", metavar="MODEL", help="a model on the Hugging Face Hub, or a folder with its config.json")
    add("--ranks", type=_positive, required=True, help="how many share the experts")
    add("--max-tokens", type=_positive, default=4096, metavar="N", help="of each rank (default: %(default)s)")
    add("--device", default="H100", help="cpu, or a model of GPU such as A100 (default: %(default)s)")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="default: the configuration's")
    add("--revision", help="a branch, tag or commit on the Hub")

    about = "draw the ranks' saved stats: the load per expert and rank, and who waits for whom"
    add = command("report", about)
    add("files", type=Path, nargs="+", metavar="FILE", help="from ex.stats().save(path), on each rank")
    add("--output", type=Path, default="report.png", help="a .png, .svg or .pdf file (default: %(default)s)")

    about = "print the folder that holds the stand-ins for deep_ep and deep_gemm, for PYTHONPATH"
    command("compat-path", about)

    add = command("bench", "measure speed on this machine, and exit with 1 if a target is missed")
    add("what", choices=[*bench.NAMES, "vllm"])
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is for `layer` (default: %(default)s)")
    folder = "for the JSON, and any plot (default: here)"
    add("--output", type=Path, default=".", metavar="FOLDER", help=folder)
    only = "of `layer`'s table, run only these"
    for option, choices, about in (
        ("--models", layer_cells.LAYERS, "models"),
        ("--formats", layer_cells.FORMATS, "formats of weights"),
        ("--routings", layer_cells.ROUTINGS, "routings"),
    ):
        add(option, nargs="+", choices=choices, metavar="NAME", help=f"{only} {about}: {', '.join(choices)}")
    add("--tokens", nargs="+", type=_positive, metavar="N", help=f"{only} batch sizes, which may be any")
    peers = f"of `layer` or `vllm`, run only these peers, or none: {', '.join(PEERS)}"
    add("--peers", nargs="*", choices=PEERS, metavar="NAME", help=peers)
    cases = vllm_models.CASES
    add(
        "--cases",
        nargs="+",
        choices=cases,
        metavar="NAME",
        help=f"of `vllm`, run only these: {', '.join(cases)}",
    )
    return parser


def main() -> None:
    args = _parser().parse_args()
    # Ranks that share a GPU each need a hardware queue. CUDA reads this when it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    passed = True
    try:
        if args.command == "demo":
            passed = demo.run(args.model, args.ranks, args.tokens, args.device, args.inner)
        elif args.command == "doctor":
            passed = doctor.run(args.device, args.timeout, _cluster_options(args))
        elif args.command == "plan":
            _require("transformers", "it")
            from tokenyard.integrations.transformers.plan import make_plan

            options = {"dtype": args.dtype, "revision": args.revision}
            print(make_plan(args.model, args.ranks, args.max_tokens, args.device, **options))
        elif args.command == "compat-path":
            print(compat.path())
        elif args.command == "report":
            _require("matplotlib", "its plot")
            report.run(args.files, args.output)
        elif args.what == "vllm":
            passed = _bench_vllm(args)
        else:
            passed = _bench(args.what, args.device, args.output, _selection(args))
    except (ValueError, RuntimeError, OSError) as error:
        sys.exit(f"tokenyard {args.command}: {error}")
    except KeyboardInterrupt:
        # The ranks' threads may be inside native calls, which must not see the interpreter shut down.
        print(f"\ntokenyard {args.command}: interrupted", file=sys.stderr, flush=True)
        os._exit(130)
    sys.exit(0 if passed else 1)

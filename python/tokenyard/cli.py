"""The `tokenyard` command."""

import argparse
import importlib.util
import os
import sys
from pathlib import Path

import torch

from tokenyard import __version__, compat, demo, doctor, report
from tokenyard.bench import compat as stand_ins
from tokenyard.bench import exchange, gemm, hosts, layer, train
from tokenyard.models import MODELS

_BENCHMARKS = {
    "compat": stand_ins.run,
    "exchange": exchange.run,
    "gemm": gemm.run,
    "hosts": hosts.run,
    "layer": layer.run,
    "train": train.run,
}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"is {text!r}, but must be a whole number of at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tokenyard", description="Expert-parallel mixture-of-experts layers."
    )
    parser.add_argument("--version", action="version", version=f"tokenyard {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = (
        "run a real model's layer on several ranks, with random weights, and check it against plain PyTorch"
    )
    run = commands.add_parser("demo", help=about, description=about)
    run.add_argument(
        "--model",
        type=str.lower,
        choices=MODELS,
        default="qwen3-30b",
        metavar="NAME",
        help=f"one of {', '.join(MODELS)} (default: %(default)s)",
    )
    run.add_argument(
        "--ranks", type=_positive, help="default: one for each GPU if there are several, or else 4"
    )
    run.add_argument("--tokens", type=_positive, help="on each rank (default: 4096 on a GPU, 64 on the CPU)")
    run.add_argument(
        "--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: cuda if it can run"
    )
    run.add_argument(
        "--inner", type=_positive, help="an expert's inner width, to fit a large model (default: the model's)"
    )
    about = (
        "check the devices, kernels and links, alone or under torchrun, and exit with 1 if anything is wrong"
    )
    checkup = commands.add_parser("doctor", help=about, description=about)
    checkup.add_argument(
        "--device",
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="default: cuda if PyTorch sees a GPU",
    )
    checkup.add_argument(
        "--timeout",
        type=_positive,
        default=60,
        metavar="SECONDS",
        help="for any one wait (default: %(default)s)",
    )
    about = "draw the ranks' saved stats: the load per expert and rank, and who waits for whom"
    draw = commands.add_parser("report", help=about, description=about)
    draw.add_argument(
        "files", type=Path, nargs="+", metavar="FILE", help="from ex.stats().save(path), on each rank"
    )
    draw.add_argument(
        "--output",
        type=Path,
        default=Path("report.png"),
        help="a .png, .svg or .pdf file (default: %(default)s)",
    )
    about = "print the folder that holds the stand-ins for deep_ep and deep_gemm, for PYTHONPATH"
    commands.add_parser("compat-path", help=about, description=about)
    about = "measure speed on this machine, and exit with 1 if a target is missed"
    bench = commands.add_parser("bench", help=about, description=about)
    bench.add_argument("what", choices=_BENCHMARKS)
    bench.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu is for `layer` (default: %(default)s)"
    )
    bench.add_argument(
        "--output",
        type=Path,
        default=Path(),
        metavar="FOLDER",
        help="for the JSON, and any plot (default: here)",
    )
    return parser


def _require(package: str, what: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise RuntimeError(f"{what} needs {package}. Run `pip install {package}`.")


def _bench(what: str, device: str, output: Path) -> bool:
    if device == "cpu":
        if what != "layer":
            raise ValueError(f"{what} runs only on a GPU. The benchmark for the CPU is `layer`.")
        _require("transformers", "the comparison")
        from tokenyard.bench import cpu_layer

        return cpu_layer.run()
    if not torch.cuda.is_available():
        raise RuntimeError("it needs a GPU, and PyTorch sees none.")
    if what in ("exchange", "layer"):
        _require("matplotlib", "its plot")
    return _BENCHMARKS[what](output)


def main() -> None:
    args = _parser().parse_args()
    # Ranks that share a GPU each need a hardware queue. CUDA reads this when it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    try:
        if args.command == "demo":
            passed = demo.run(args.model, args.ranks, args.tokens, args.device, args.inner)
        elif args.command == "doctor":
            passed = doctor.run(args.device, args.timeout)
        elif args.command == "compat-path":
            print(compat.path())
            passed = True
        elif args.command == "report":
            _require("matplotlib", "its plot")
            report.run(args.files, args.output)
            passed = True
        else:
            passed = _bench(args.what, args.device, args.output)
    except (ValueError, RuntimeError, OSError) as error:
        sys.exit(f"tokenyard {args.command}: {error}")
    except KeyboardInterrupt:
        # The ranks' threads may be inside native calls, which must not see the interpreter shut down.
        print(f"\ntokenyard {args.command}: interrupted", file=sys.stderr, flush=True)
        os._exit(130)
    sys.exit(0 if passed else 1)

import argparse
from pathlib import Path

from . import models, sides
from .architectures import architectures
from .compare import Bench, Choices, console
from .cpu import bandwidth, checkout, long_prompt, neighbours, speed
from .embedded import embedded, prefix, speculation
from .embeddings import embeddings
from .growth import growth
from .overhead import sglang, vllm
from .package import package
from .parser import parser
from .quality import quality
from .start import checkout_start, gguf_start, start
from .transport import flat_out, paced, protocols, tensors

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(speed, long_prompt, quality, bandwidth, neighbours, embeddings),
        *(start, gguf_start, package, checkout, checkout_start),
        *(embedded, architectures, speculation, prefix, vllm, sglang),
        *(paced, flat_out, protocols, tensors, parser, growth),
    )
}


def main() -> None:
    options = argparse.ArgumentParser(
        prog="python -m benchmarks",
        epilog="\n".join(f"{name:14} {run.__doc__}" for name, run in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    options.add_argument("names", nargs="*", metavar="NAME", help="all, if none is given")
    options.add_argument("--rounds", type=int, default=5)
    usual = Choices()
    options.add_argument("--models", nargs="+", default=usual.models, choices=models.NAMES)
    options.add_argument("--bits", nargs="+", type=int, default=usual.bits, choices=usual.bits)
    options.add_argument("--formats", nargs="+", default=usual.formats, choices=usual.formats)
    options.add_argument("--streams", nargs="+", type=int, default=usual.streams)
    options.add_argument("--other", type=lambda text: Path(text).absolute(), metavar="CHECKOUT")
    args = options.parse_args()
    choices = Choices(args.models, args.bits, args.formats, args.streams, args.other)
    if unknown := [name for name in args.names if name not in BENCHMARKS]:
        options.error(f"no benchmark is named {unknown[0]!r}; choose from {', '.join(BENCHMARKS)}")
    for name in args.names or BENCHMARKS:
        console.rule(name)
        if name in ("vllm", "sglang") and not sides.is_installed(name):
            console.print(f"{name} is not installed, so this is left out; run `make engine-envs`")
            continue
        with Bench(args.rounds, choices) as bench:
            BENCHMARKS[name](bench)


main()

import argparse

from . import sides
from .architectures import architectures
from .compare import Bench, console
from .cpu import bandwidth, large, neighbours, small
from .embedded import embedded, prefix, speculation
from .growth import growth
from .overhead import sglang, vllm
from .package import package
from .parser import parser
from .quality import quality, quality_large
from .start import start
from .transport import flat_out, paced, protocols, tensors

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(small, large, bandwidth, neighbours, start, package, quality, quality_large),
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
    args = options.parse_args()
    if unknown := [name for name in args.names if name not in BENCHMARKS]:
        options.error(f"no benchmark is named {unknown[0]!r}; choose from {', '.join(BENCHMARKS)}")
    for name in args.names or BENCHMARKS:
        console.rule(name)
        if name in ("vllm", "sglang") and not sides.is_installed(name):
            console.print(f"{name} is not installed, so this is left out; run `make engine-envs`")
            continue
        with Bench(args.rounds) as bench:
            BENCHMARKS[name](bench)


main()

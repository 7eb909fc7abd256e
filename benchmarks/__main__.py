import argparse
from pathlib import Path

from . import sides
from .compare import Bench, console
from .embedded import embedded, prefix, speculation
from .growth import growth
from .overhead import sglang, vllm
from .parser import parser
from .perplexity import perplexity
from .transport import flat_out, paced, protocols, tensors

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(embedded, speculation, prefix, perplexity, vllm, sglang),
        *(paced, flat_out, protocols, tensors, parser, growth),
    )
}


def main() -> None:
    options = argparse.ArgumentParser(
        prog="python -m benchmarks",
        epilog="\n".join(f"{name:12} {run.__doc__}" for name, run in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    options.add_argument("names", nargs="*", metavar="NAME", help="all, if none is given")
    options.add_argument("--rounds", type=int, default=5)
    options.add_argument("--plot", type=Path, help="where to draw the results of `embedded`")
    args = options.parse_args()
    if unknown := [name for name in args.names if name not in BENCHMARKS]:
        options.error(f"no benchmark is named {unknown[0]!r}; choose from {', '.join(BENCHMARKS)}")
    for name in args.names or BENCHMARKS:
        console.rule(name)
        if name in ("vllm", "sglang") and not sides.is_installed(name):
            console.print(f"{name} is not installed, so this is left out; run `make engine-envs`")
            continue
        with Bench(args.rounds) as bench:
            panels = BENCHMARKS[name](bench)
        if panels and args.plot:
            from .plot import save_plot

            save_plot(panels, args.plot)


main()

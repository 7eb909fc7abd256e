#!/usr/bin/env bash
# Builds the environment in which the tests run SGLang on a CPU. Not for serving.
set -euo pipefail

target=${1:?usage: build-env.sh DIR}
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(cd "$here/../../.." && pwd)

if [[ -e $target ]]; then
    echo "$target exists; remove it to build it again" >&2
    exit 1
fi
trap 'rm -rf "$target"' EXIT

uv venv --python 3.11 "$target"
install=(uv pip install --python "$target/bin/python")
# uv builds a folder on its command line every time, C and all, but reuses one that a file names.
"${install[@]}" --requirements "$here/requirements.txt" --requirements - <<<"-e $(realpath --relative-to=. "$root")"
# --compile-bytecode covers the whole environment, and halves the time that each process imports.
"${install[@]}" --compile-bytecode --no-deps --requirements "$root/backends/sglang/requirements.txt"

site_packages=$("$target/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cp "$here/sgl_kernel.py" "$site_packages/"
cp "$here/enginebay.env" "$target/"

trap - EXIT

#!/usr/bin/env bash
# Builds the peers' environment: llama.cpp with its source, ONNX Runtime, and on request OpenVINO GenAI.
set -euo pipefail

target=${1:?usage: build-env.sh DIR [--openvino]}
if [[ ! -e $target ]]; then
  trap 'rm -rf "$target"' EXIT
  uv venv --quiet --seed --python 3.11 "$target"
  uv pip install --quiet --python "$target" scikit-build-core
  # The source archive holds llama.cpp's converter. Building from it also compiles for this CPU.
  "$target/bin/python" -m pip download --quiet --no-deps --no-build-isolation --no-binary :all: \
    --dest "$target" llama-cpp-python==0.3.38
  mkdir "$target/source"
  tar -xzf "$target"/llama_cpp_python-*.tar.gz -C "$target/source" --strip-components 1
  CMAKE_ARGS='-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF' \
    uv pip install --python "$target" "$target/source"
  trap - EXIT
fi
uv pip install --quiet --python "$target" onnxruntime==1.32.0 "tokenizers<1"
if [[ ${2:-} == --openvino ]]; then
  uv pip install --python "$target" --requirements "$(dirname "${BASH_SOURCE[0]}")/openvino.txt"
fi

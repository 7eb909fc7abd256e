#!/usr/bin/env bash
# Builds the environment of the CPU benchmark's peers: llama.cpp and OpenVINO GenAI.
set -euo pipefail

target=${1:?usage: build-env.sh DIR}
trap 'rm -rf "$target"' EXIT
uv venv --quiet --python 3.11 "$target"
# llama.cpp is compiled for this CPU, so a build cached on another machine will not do.
uv cache clean --force --quiet llama-cpp-python
CMAKE_ARGS='-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF' \
  uv pip install --python "$target" --requirements "$(dirname "${BASH_SOURCE[0]}")/requirements.txt"
trap - EXIT

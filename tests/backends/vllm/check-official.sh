#!/usr/bin/env bash
# Checks the adapter against the pinned official vLLM, which imports without a GPU but cannot
# generate. The install is also the proof that its pins and the project's resolve together.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/../../.."
env=.venvs/vllm-official
[[ -d $env ]] || uv venv --quiet --python 3.11 "$env"
uv pip install --quiet --python "$env" --editable ".[vllm]" pytest pytest-asyncio pytest-timeout
# Its own cache, since two releases that share one keep invalidating each other's entries.
export VLLM_CACHE_ROOT=$PWD/$env/cache VLLM_NO_USAGE_STATS=1
exec "$env/bin/pytest" tests/backends/vllm/check_api.py "$@"

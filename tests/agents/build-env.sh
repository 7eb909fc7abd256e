#!/usr/bin/env bash
# build-env.sh DIR: the coding agents that `make test-agents` runs, with their commands in DIR/bin.
set -euo pipefail

environment=$1

uv venv --quiet --allow-existing --python .venvs/transformers/bin/python "$environment"
uv pip install --quiet --compile-bytecode --python "$environment" aider-chat==0.86.2
cp "$(dirname "$0")/package.json" "$environment"
# Claude Code and opencode put their platform's binary in place with an install script.
npm install --prefix "$environment" --no-audit --no-fund --loglevel error
(cd "$environment/bin" && ln -sf ../node_modules/.bin/{claude,codex,opencode,qwen} .)

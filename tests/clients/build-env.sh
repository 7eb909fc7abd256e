#!/usr/bin/env bash
# build-env.sh DIR: the frameworks that `make test-clients` runs, in an environment of their own.
# It sees the default environment beneath it, which supplies pytest, the harness and torch.
set -euo pipefail

here=$(dirname "$0")
environment=$1
base=.venvs/transformers/bin/python
site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

uv venv --quiet --allow-existing --python "$base" "$environment"
uv pip install --quiet --compile-bytecode --python "$environment" -r "$here/requirements.txt"
echo "import site; site.addsitedir('$(site_packages "$base")')" \
  >"$(site_packages "$environment/bin/python")/base.pth"
cp "$here/package.json" "$environment"
npm install --prefix "$environment" --ignore-scripts --no-audit --no-fund --loglevel error

#!/usr/bin/env bash
# usage: scripts/package.sh [ENGINE]
# Builds dist/enginebay[-ENGINE]/, a folder for `local-ai backends install` that needs neither this
# checkout nor a Python on the machine. It packages the environment that install.sh made.
set -euo pipefail
fail() { echo "package.sh: $*" >&2; exit 1; }

engine=${1:-transformers}
[[ $(uname) == Linux ]] || fail "packages are for Linux; here, use ./run.sh register BACKENDS_DIR"

CDPATH='' cd -P "$(dirname "${BASH_SOURCE[0]}")/.."
[[ -f backends/$engine/requirements.txt ]] || fail "there is no engine named '$engine'; see ./install.sh --help"
environment=.venvs/$engine
[[ -e $environment/external ]] && fail "$engine is your own build (install.sh --python), which cannot be packaged"
[[ -x $environment/bin/enginebay ]] || ./install.sh "$engine"
# shellcheck source=scripts/uv.sh
source scripts/uv.sh
ensure_uv

wheels=$(mktemp -d)
trap 'rm -r "$wheels"' EXIT
# By way of a source archive, so that nothing stale in build/ gets in.
uv build --quiet --python "$environment" --out-dir "$wheels"
"$environment/bin/python" -P scripts/bundle.py "$engine" "$wheels"/*.whl

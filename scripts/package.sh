#!/usr/bin/env bash
# usage: scripts/package.sh [ENGINE] [--variant VARIANT] [--name NAME] [--image]
# Builds dist/NAME/, a folder for `local-ai backends install` that needs neither this checkout nor a
# Python on the machine, and with --image also dist/NAME.tar. docs/installing.md has the details.
set -euo pipefail
fail() { echo "package.sh: $*" >&2; exit 1; }

engine=transformers variant='' name='' wants_image=false
while (($#)); do
  case $1 in
    --variant) variant=${2:?--variant needs a value}; shift ;;
    --name) name=${2:?--name needs a value}; shift ;;
    --image) wants_image=true ;;
    *) engine=$1 ;;
  esac
  shift
done
[[ $(uname) == Linux ]] || fail "packages are for Linux; here, use ./run.sh register BACKENDS_DIR"

CDPATH='' cd -P "$(dirname "${BASH_SOURCE[0]}")/.."
[[ -f backends/$engine/requirements.txt ]] || fail "there is no engine named '$engine'; see ./install.sh --help"
if [[ -z $name ]]; then
  name=enginebay-$engine
  [[ $engine == transformers ]] && name=enginebay
fi
[[ $name =~ ^[a-z0-9][a-z0-9_-]*$ ]] || fail "'$name' cannot name a backend; use lower-case letters, digits and hyphens"
for tool in cc ldd readelf strip; do
  command -v $tool >/dev/null || fail "$tool is missing; install a C compiler and binutils (build-essential on Debian)"
done
# shellcheck source=scripts/uv.sh
source scripts/uv.sh

flags=()
if [[ -n $variant ]]; then
  environment=.venvs/$engine-$variant
  ./install.sh "$engine" --variant "$variant"
  flags+=(--variant "$variant")
else
  environment=.venvs/$engine
  [[ -e $environment/external ]] && fail "$engine is your own build (install.sh --python), which cannot be packaged"
  [[ -x $environment/bin/enginebay ]] || ./install.sh "$engine"
fi
ensure_uv

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
# By way of a source archive, so that nothing stale in build/ gets in.
uv build --quiet --python "$environment" --out-dir "$scratch"
uv pip install --quiet --python "$environment" --target "$scratch/tools" 'patchelf>=0.17'
PATH=$scratch/tools/bin:$PATH \
  "$environment/bin/python" -m scripts.bundle "$engine" "$scratch"/*.whl "dist/$name" "${flags[@]}"

source=$PWD/dist/$name
if $wants_image; then
  "$environment/bin/python" -m scripts.image "dist/$name" "dist/$name.tar"
  source=ocifile://$source.tar
fi
printf '==> Next: local-ai backends install %q\n' "$source" >&2

#!/usr/bin/env bash
# What LocalAI spawns: `run.sh [--engine NAME] ARGS` runs `enginebay ARGS` in that engine's
# environment. It never installs, because LocalAI gives a backend only seconds to start.
set -euo pipefail

self=${BASH_SOURCE[0]}
while [[ -L $self ]]; do  # macOS may lack `readlink -f`.
  target=$(readlink "$self")
  [[ $target == /* ]] && self=$target || self=$(dirname "$self")/$target
done
root=$(CDPATH='' cd -P "$(dirname "$self")" && pwd)

engine=${ENGINEBAY_ENGINE:-transformers}
[[ -f $root/.venvs/default ]] && engine=$(<"$root/.venvs/default")  # A package has one engine.
args=()
while (($#)); do
  case $1 in
    --engine) engine=${2:-}; shift $(($# > 1)) ;;
    --engine=*) engine=${1#*=} ;;
    *) args+=("$1") ;;
  esac
  shift
done

name=$engine
[[ $engine == scripted ]] && name=transformers
environment=$root/.venvs/$name
if [[ ! $name =~ ^[a-z0-9_]+$ || ! -x $environment/bin/enginebay ]]; then
  # An engine is a folder with a requirements.txt. A packaged copy has no such folders to list.
  engines=''
  for file in "$root"/backends/*/requirements.txt; do
    [[ -f $file ]] && engines+=", $(basename "$(dirname "$file")")"
  done
  if [[ -n $engines && $engines, != *", $name,"* ]]; then
    echo "enginebay: there is no engine named '$engine'; choose from ${engines#, }" >&2
  else
    printf 'enginebay: the %s engine is not installed; run: %q %q\n' "$name" "$root/install.sh" "$name" >&2
  fi
  exit 1
fi
if [[ -f $environment/enginebay.env ]]; then
  set -a
  # shellcheck source=/dev/null
  source "$environment/enginebay.env"
  set +a
fi

export ENGINEBAY_ENGINE=$engine
# Engines run tools from their environment, such as ninja.
export PATH=$environment/bin:$PATH
exec "$environment/bin/enginebay" ${args[@]+"${args[@]}"}

#!/usr/bin/env bash
# Makes .venvs/<engine>/, the environment that run.sh uses. Safe to run again.
set -euo pipefail
unset VIRTUAL_ENV

usage() {
  cat <<'USAGE'
usage: ./install.sh [ENGINE] [--python PATH] [--dev]

  ENGINE         transformers (the default), vllm, sglang or trtllm
  --python PATH  use the environment of this interpreter, which has the engine already
  --dev          add the tools for tests and linting
USAGE
}
say() { echo "==> $*" >&2; }
fail() { echo "install.sh: $*" >&2; exit 1; }

engine=transformers python='' extras=()
while (($#)); do
  case $1 in
    transformers | vllm | sglang | trtllm) engine=$1 ;;
    --python) python=${2:?--python needs a path}; shift ;;
    --python=*) python=${1#*=} ;;
    --dev) extras+=(--group dev) ;;
    -h | --help) usage; exit ;;
    *) usage >&2; fail "unknown argument '$1'" ;;
  esac
  shift
done
if [[ -n $python ]]; then
  python=$(command -v "$python") || fail "--python names no program; give the path of an interpreter"
  [[ $python == /* ]] || python=$PWD/$python
fi

CDPATH='' cd -P "$(dirname "${BASH_SOURCE[0]}")"
environment=$PWD/.venvs/$engine
requirements=backends/$engine/requirements.txt
# shellcheck source=scripts/uv.sh
source scripts/uv.sh

install() { uv pip install --compile-bytecode "$@"; }

has_gpu() {
  { command -v nvidia-smi && nvidia-smi --list-gpus; } >/dev/null 2>&1 || [[ -e /dev/kfd ]]
}

install_cpu_torch() {
  say "No GPU found: trying torch's small CPU build"
  local pins
  pins=$(grep -E '^torch(vision)?==' "$requirements")
  # Only the look-up gets the short timeout: a slow download is no reason to fetch a larger one.
  if UV_HTTP_TIMEOUT=5 UV_HTTP_RETRIES=0 \
    install --python "$environment" --torch-backend cpu --dry-run -r - <<<"$pins" 2>/dev/null; then
    install --python "$environment" --torch-backend cpu -r - <<<"$pins"
  else
    say "The CPU build is out of reach: using the default one, which is larger and runs on a CPU too"
  fi
}

install_engine() {
  local flags=() wanted
  wanted=$(find_python)
  if [[ $engine != transformers ]] && ! has_gpu; then
    say "This machine has no GPU that $engine can use. Its official package will install but cannot"
    say "generate here: use the default engine (./install.sh), or your own build (--python PATH)."
  fi
  [[ $engine == trtllm ]] && wanted=3.12  # The only Python that both it and Enginebay support.
  [[ -f backends/$engine/overrides.txt ]] && flags+=(--override "backends/$engine/overrides.txt")
  [[ -e $environment/external ]] && rm -r "$environment"
  [[ -e $environment/test-build ]] &&
    fail "$environment is a CPU build for tests; delete it to install the official $engine"
  if [[ ! -x $environment/bin/python ]]; then
    say "Creating $environment"
    # A half-made environment would pass for an installation.
    trap 'rm -rf "$environment"' EXIT
    uv venv --quiet --clear --python "$wanted" "$environment"
  fi
  if [[ $engine == transformers && $(uname) == Linux && ! -e $environment/bin/torchrun ]]; then
    has_gpu || install_cpu_torch
  fi
  say "Installing Enginebay and $engine"
  install --python "$environment" -r "$requirements" --editable . \
    ${flags[@]+"${flags[@]}"} ${extras[@]+"${extras[@]}"}
  trap - EXIT
}

adopt_environment() {
  local module=${engine/trtllm/tensorrt_llm}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "$python is older than Python 3.11"
  "$python" -I -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$module'))" ||
    fail "$python has no $engine; install it there, or leave out --python"
  [[ -e $environment/pyvenv.cfg && $python != "$environment"/* ]] &&
    fail "$environment exists; delete it to use $python instead"
  say "Adding Enginebay to the environment of $python"
  install --python "$python" --editable . ${extras[@]+"${extras[@]}"}
  [[ $python == "$environment"/* ]] && return
  mkdir -p "$environment/bin"
  touch "$environment/external"
  printf '#!/usr/bin/env bash\nPATH=%q:$PATH exec %q -P -m enginebay.services.cli "$@"\n' \
    "$(dirname "$python")" "$python" >"$environment/bin/enginebay"
  chmod +x "$environment/bin/enginebay"
}

ensure_uv
if [[ -n $python ]]; then adopt_environment; else install_engine; fi
# An editable install compiles nothing, and the checkout may be read-only when LocalAI runs it.
"${python:-$environment/bin/python}" -m compileall -q common backends services
say "Installed $(./run.sh --engine "$engine" --version) with $engine. Next: ./run.sh register BACKENDS_DIR"

#!/usr/bin/env bash
# Makes .venvs/<engine>/, the environment that run.sh uses. Safe to run again.
set -euo pipefail
unset VIRTUAL_ENV

root=$(CDPATH='' cd -P "$(dirname "${BASH_SOURCE[0]}")" && pwd)
engines=$(cd "$root/backends" && for file in */requirements.txt; do printf '%s ' "${file%/*}"; done)

usage() {
  cat <<USAGE
usage: ./install.sh [ENGINE] [--python PATH] [--dev] [--variant VARIANT]

  ENGINE         one of: $engines(the default is transformers)
  --python PATH  use the environment of this interpreter, which has the engine already
  --dev          add the tools for tests and linting
  --variant V    for \`make package\`: make .venvs/ENGINE-V/ for that hardware instead of this
                 machine's; one of: cpu cuda12 cuda13 rocm, or gguf for a CPU with no torch

torch's build is chosen by the hardware. UV_TORCH_BACKEND (cpu, cu126, rocm7.2, ...) overrules that.
USAGE
}
say() { echo "==> $*" >&2; }
fail() { echo "install.sh: $*" >&2; exit 1; }

engine=transformers python='' variant='' extras=()
while (($#)); do
  case $1 in
    --python) python=${2:?--python needs a path}; shift ;;
    --python=*) python=${1#*=} ;;
    --variant) variant=${2:?--variant needs a value}; shift ;;
    --dev) extras+=(--group dev) ;;
    -h | --help) usage; exit ;;
    *)
      [[ " $engines" == *" $1 "* ]] || { usage >&2; fail "unknown argument '$1'"; }
      engine=$1
      ;;
  esac
  shift
done
if [[ -n $python ]]; then
  [[ -z $variant ]] || fail "--python uses your own build, which has no variants; give one of them"
  python=$(command -v "$python") || fail "--python names no program; give the path of an interpreter"
  [[ $python == /* ]] || python=$PWD/$python
fi

cd "$root"
environment=$PWD/.venvs/$engine${variant:+-$variant}
requirements=backends/$engine/requirements.txt
# shellcheck source=scripts/uv.sh
source scripts/uv.sh
# shellcheck source=scripts/torch.sh
source scripts/torch.sh
if [[ -n $variant ]]; then assume_hardware "$variant"; else hardware=$(find_hardware); fi
ensure_uv

# An engine's install.env may set these.
python_version='' # The Python to make its environment with; by default, the one on PATH.
module=$engine    # The name by which Python imports it.
uv_flags=()       # More arguments for `uv pip install`.
# shellcheck source=/dev/null
[[ -f backends/$engine/install.env ]] && source "backends/$engine/install.env"

install() { uv pip install --compile-bytecode "$@"; }

install_engine() {
  local wanted
  wanted=${python_version:-$(find_python)}
  if [[ $engine != transformers && $hardware != cuda13 ]]; then
    say "The official $engine needs an NVIDIA GPU, Turing or later, with a driver of 580 or later."
    say "It cannot generate here: use the default engine (./install.sh), or your own build (--python PATH)."
  fi
  [[ -e $environment/external ]] && rm -r "$environment"
  [[ -e $environment/test-build ]] &&
    fail "$environment is a CPU build for tests; delete it to install the official $engine"
  if [[ ! -x $environment/bin/python ]]; then
    say "Creating $environment"
    # A half-made environment would pass for an installation.
    trap 'rm -rf "$environment"' EXIT
    uv venv --quiet --clear --python "$wanted" "$environment"
  fi
  local pins=--requirement
  if [[ $variant == gguf ]]; then
    pins=--constraint # Only what Enginebay itself needs, but at the tested versions.
  elif [[ $engine == transformers && $(uname) == Linux ]]; then
    install_torch "$hardware"
  fi
  say "Installing Enginebay and $engine"
  install --python "$environment" "$pins" "$requirements" --editable . \
    ${uv_flags[@]+"${uv_flags[@]}"} ${extras[@]+"${extras[@]}"}
  trap - EXIT
}

adopt_environment() {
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

if [[ -n $python ]]; then adopt_environment; else install_engine; fi
[[ -z $variant ]] || exit 0
# An editable install compiles nothing, and the checkout may be read-only when LocalAI runs it.
"${python:-$environment/bin/python}" -m compileall -q common backends services
if ! problem=$(check_gpu "${python:-$environment/bin/python}"); then say "Warning: $problem"; fi
say "Installed $(./run.sh --engine "$engine" --version) with $engine. Next: ./run.sh register BACKENDS_DIR"

# shellcheck shell=bash
# Sourced from the repository's root by the scripts that need Python and uv.

find_python() {
  local candidate
  for candidate in python3 python3.13 python3.12 python3.11 python; do
    "$candidate" -c 'import sys; assert sys.version_info >= (3, 11); print(sys.executable)' \
      2>/dev/null && return
  done
  echo "Enginebay needs Python 3.11 or later, and none is on PATH; install one" >&2
  return 1
}

# Puts uv on PATH. If the machine has none, it goes into .venvs/uv/ and nowhere else.
ensure_uv() {
  local home=$PWD/.venvs/uv python
  export PATH=$PATH:$home/bin
  uv --version >/dev/null 2>&1 && return
  export PATH=$home/bin:$PATH
  python=$(find_python) || return
  echo "==> Installing uv into $home" >&2
  if "$python" -m venv "$home" >/dev/null 2>&1; then
    "$home/bin/python" -m pip install --quiet uv
  elif ! "$python" -m pip install --quiet --upgrade --target "$home" uv; then
    echo "$python has neither venv nor pip; install one of them (python3-venv on Debian), or uv" >&2
    return 1
  fi
  hash -r
}

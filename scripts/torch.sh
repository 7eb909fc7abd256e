# shellcheck shell=bash disable=SC2034,SC2154
# Chooses the embedded engine's build of torch. install.sh sources this, and its variables are used.

CUDA12_PINS=backends/transformers/cuda12.txt

# Prints cuda13, cuda12, amd or none. CUDA 13 needs a driver of 580 and compute capability 7.5.
# backends/shared/gpu.py asks the driver too, but it needs the environment that this helps to make.
find_hardware() {
  local gpus
  gpus=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null) || gpus=''
  if [[ -n $gpus ]]; then
    awk -F', ' '$1 + 0 < 580 || $2 + 0 < 7.5 { old = 1 } END { print old ? "cuda12" : "cuda13" }' <<<"$gpus"
  elif [[ -e /dev/kfd ]]; then
    echo amd
  else
    echo none
  fi
}

# Sets `hardware`, and the build of torch, to those of a package's variant.
assume_hardware() {
  [[ $engine == transformers || $1 == cuda13 ]] ||
    fail "the official $engine is built only for CUDA 13, so its one variant is cuda13"
  unset UV_TORCH_BACKEND
  case $1 in
    cpu | gguf) hardware=none ;;
    cuda13) hardware=cuda13 ;;
    cuda12) hardware=cuda12 UV_TORCH_BACKEND=cu126 ;;
    rocm) hardware=amd UV_TORCH_BACKEND=rocm7.2 ;;
    *) fail "there is no variant named '$1'; choose from cpu, cuda12, cuda13, rocm and gguf" ;;
  esac
}

# Fails, and prints why, if the machine has a GPU that this interpreter's torch cannot use.
check_gpu() { "$1" -P -m enginebay.backends.shared.gpu "$engine"; }

install_torch() {
  local backend=${UV_TORCH_BACKEND:-} flags=()
  if [[ -z $backend ]]; then
    case $1 in
      cuda13) backend=default ;;
      cuda12) backend=cu126 ;;
      amd) backend=auto ;; # uv asks ROCm for the card's architecture.
      none) backend=cpu ;;
    esac
    # A torch that suits the machine stays. Without a GPU, any build does.
    if [[ -z $variant && -e $environment/bin/torchrun ]] && check_gpu "$environment/bin/python" >/dev/null; then
      grep -qs "^__version__ = .*+cu12" "$environment"/lib/*/site-packages/torch/version.py &&
        uv_flags+=(--override "$CUDA12_PINS")
      return 0
    fi
  fi
  [[ $backend == cu12* ]] && flags+=(--override "$CUDA12_PINS")
  flags+=(--python "$environment" --reinstall-package torch --reinstall-package torchvision -r -)
  local pins
  pins=$(grep -E '^torch(vision)?==' "$requirements")

  if [[ $backend == default ]]; then
    say "Installing torch for CUDA 13"
    install "${flags[@]}" <<<"$pins"
  # Only the look-up gets the short timeout: a slow download is no reason to fetch a larger one.
  elif UV_HTTP_TIMEOUT=5 UV_HTTP_RETRIES=0 \
    install "${flags[@]}" --torch-backend "$backend" --dry-run <<<"$pins" 2>/dev/null; then
    say "Installing torch's $backend build"
    install "${flags[@]}" --torch-backend "$backend" <<<"$pins"
    [[ $backend == cu12* ]] && uv_flags+=(--override "$CUDA12_PINS")
  elif [[ -n ${UV_TORCH_BACKEND:-} ]]; then
    local fix="check UV_TORCH_BACKEND"
    [[ -n $variant ]] && fix="the $variant variant needs it"
    fail "PyTorch's index is out of reach, or has no $backend build of $(head -1 <<<"$pins"); $fix"
  else
    say "torch's $backend build is out of reach: using the default one, which runs on a CPU or CUDA 13"
  fi
  return 0
}

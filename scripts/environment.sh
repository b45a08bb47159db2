# Sourced by scripts/run and scripts/test: makes .venv, and installs the project into it when pyproject.toml changes.
#
#   PYTHON           the interpreter to make .venv with
#   TORCH_BUILD      cpu, default (what pip's own index has: on Linux, CUDA), or auto: cpu unless there is a GPU
#   TORCH_CPU_INDEX  where the CPU builds are

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv="$root/.venv"

find_python() {
  local candidate
  for candidate in ${PYTHON:-python3 python python3.13 python3.12 python3.11}; do
    if "$candidate" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "error: topk_train needs Python 3.11, 3.12 or 3.13; install one, or name it with PYTHON=/path/to/python" >&2
  return 1
}

# A cluster's login node has no GPU of its own, but shares .venv with the nodes that do.
has_gpu() {
  [ -e /dev/nvidiactl ] || command -v nvidia-smi >/dev/null || [[ $(timeout 3 sinfo -h -o %G 2>/dev/null) == *gpu* ]]
}

# Spares a Linux machine without a GPU some 5 GB of CUDA libraries. Elsewhere the default build has none.
install_cpu_torch() {
  local index=${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu} build=${TORCH_BUILD:-auto}
  case $build in
    default) return ;;
    cpu) ;;
    auto) if has_gpu; then return; fi ;;
    *) echo "error: TORCH_BUILD must be auto, cpu or default; got $build" >&2; return 1 ;;
  esac
  if [ "$(uname)" != Linux ] || compgen -G "$venv/lib/python*/site-packages/torch" >/dev/null; then
    return
  fi
  # pip would try an index that does not answer for minutes, so ask it once first.
  if timeout 5 "$venv/bin/python" -c 'import sys, urllib.request; urllib.request.urlopen(sys.argv[1])' \
      "${index%/}/torch/" 2>/dev/null &&
    "$venv/bin/python" -m pip install --quiet --retries 1 --index-url "$index" \
      $(grep -oE 'torch(vision)?>=[0-9.]+' "$root/pyproject.toml") >&2; then
    echo "Took torch's CPU build. For a GPU, remove $venv and run again with TORCH_BUILD=default." >&2
  elif [ "$build" = cpu ]; then
    echo "error: cannot get torch from $index; name a mirror with TORCH_CPU_INDEX, or set TORCH_BUILD=default" >&2
    return 1
  else
    echo "Cannot get torch's CPU build from $index; taking the default build, which is several GB larger." >&2
  fi
}

# install [EXTRA]
install() {
  local stamp="$venv/installed-${1:-base}.toml" python
  if ! cmp -s "$root/pyproject.toml" "$stamp"; then
    if [ ! -x "$venv/bin/pip" ]; then
      python=$(find_python)
      "$python" -m venv "$venv"
    fi
    echo "Installing into $venv; the first time takes a few minutes." >&2
    install_cpu_torch
    "$venv/bin/python" -m pip install --quiet --editable "$root${1:+[$1]}" >&2
    cp "$root/pyproject.toml" "$stamp"
  fi
  export PATH="$venv/bin:$PATH"
}

# Sourced by scripts/run and scripts/test: makes .venv, and installs the project into it when pyproject.toml changes.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv="$root/.venv"

find_python() {
  local candidate
  for candidate in ${PYTHON:-python3 python python3.13 python3.12 python3.11}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "error: topk_train needs Python 3.11 or later; install it, or name it with PYTHON=/path/to/python" >&2
  return 1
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
    "$venv/bin/python" -m pip install --quiet --editable "$root${1:+[$1]}" >&2
    cp "$root/pyproject.toml" "$stamp"
  fi
  export PATH="$venv/bin:$PATH"
}

#!/usr/bin/env bash
# Build .venv in the checkout from the tested versions. Quick when it is already up to date.
# PYTHON names another interpreter, VENV another folder, and UV a uv to use in place of pip.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}

wanted=$({ pwd; cat pyproject.toml scripts/constraints.txt; } | cksum)
if [ "$(cat "$venv/installed" 2>/dev/null)" = "$wanted" ]; then
  exit 0
fi

python=
for candidate in ${PYTHON:-python3 python3.11 python3.12 python3.13 python3.14 python}; do
  if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    python=$candidate
    break
  fi
done
if [ -z "$python" ]; then
  echo "jaxtrain needs Python 3.11 or later. Install it, or name it with PYTHON=/path/to/python." >&2
  exit 1
fi

echo "Installing jaxtrain into $venv with $("$python" --version)" >&2
"$python" -m venv "$venv"
install=("$venv/bin/python" -m pip install)
if [ -n "${UV:-}" ]; then
  install=("$UV" pip install --python "$venv/bin/python")
fi
# Compiling every module would double the time, and most of them are never imported.
"${install[@]}" --quiet --no-compile --constraint scripts/constraints.txt --editable '.[dev]' >&2
echo "$wanted" >"$venv/installed"

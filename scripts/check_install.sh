#!/usr/bin/env bash
# Install jaxtrain into a new environment outside the checkout, as a user would, and run the demo.
# It comes from a wheel built here or, with the argument `git`, from the last commit.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
root=$PWD
python=$(cd "${VENV:-.venv}" && pwd)/bin/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

if [ "${1:-wheel}" = git ]; then
  package="git+file://$root"
else
  "$python" -m pip wheel --quiet --no-deps "$root"
  package=$(echo "$work"/jaxtrain-*.whl)
  listing=$("$python" -m zipfile --list "$package")
  for file in jaxtrain/py.typed licenses/LICENSE; do
    grep -q "$file" <<<"$listing" || { echo "The wheel lacks $file." >&2; exit 1; }
  done
fi

"$python" -m venv env
env/bin/pip install --quiet --no-compile --constraint "$root/scripts/constraints.txt" "$package"
unset PYTHONPATH
export XDG_CACHE_HOME=$work
env/bin/jaxtrain demo
# A plain install has no extras, so this must say how to get one.
touch sales.xlsx
message=$(env/bin/jaxtrain forecast predict runs/demo/forecast sales.xlsx 2>&1 || true)
grep "pip install openpyxl python-calamine" <<<"$message"

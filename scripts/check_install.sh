#!/usr/bin/env bash
# Install jaxtrain's wheel into a new environment outside the checkout, and try it there.
#
#   check_install.sh [newest|lowest] [PYTEST ARGUMENTS]
#
# `newest` is a plain pip install on Python 3.13, which runs the demo. A git URL must give the same.
# `lowest` has exactly the lower bounds of pyproject.toml, on Python 3.12.
# PYTHON names another interpreter. Any tests that are named then run against what was installed.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
versions=${1:-newest}
case $versions in
  newest) python=${PYTHON:-$("$root/scripts/find_python.sh" 3.13)} ;;
  lowest) python=${PYTHON:-$("$root/scripts/find_python.sh" 3.12)} ;;
  *) echo "Usage: $0 [newest|lowest] [PYTEST ARGUMENTS]" >&2; exit 2 ;;
esac
tests=("${@:2}")

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
"$python" -m venv "$work/env"
bin=$work/env/bin
cd "$work"
pip_install() { "$bin/pip" install --quiet --no-compile "$@"; }
# uv takes a fraction of pip's time, so it does whatever is not the user's plain install.
uv_install() {
  [ -x "$bin/uv" ] || pip_install uv
  "$bin/uv" pip install --quiet --python "$bin/python" --constraint pins.txt "$@"
}

"$bin/pip" wheel --quiet --no-deps "$root"
wheel=$(echo "$work"/jaxtrain-*.whl)
listing=$("$bin/python" -m zipfile --list "$wheel")
for file in jaxtrain/py.typed licenses/LICENSE; do
  grep -q "$file" <<<"$listing" || { echo "The wheel lacks $file." >&2; exit 1; }
done

touch pins.txt
if [ "$versions" = newest ]; then
  pip_install "$wheel"
  # A repository of its own has the checkout as it is now, with any uncommitted changes.
  git init --quiet --bare repository
  git --git-dir repository --work-tree "$root" add --all
  git --git-dir repository --work-tree "$root" -c user.name=check -c user.email=check@localhost \
    commit --quiet --no-verify --no-gpg-sign --message "The checkout"
  pip_install --no-deps --target from-git "git+file://$work/repository"
  installed=$(echo env/lib/python*/site-packages)
  diff --recursive from-git/jaxtrain "$installed/jaxtrain"
  diff from-git/jaxtrain-*/METADATA "$installed"/jaxtrain-*/METADATA

  XDG_CACHE_HOME=$work "$bin/jaxtrain" demo
  # A plain install has no extras, so this must say how to get one.
  touch sales.xlsx
  message=$(XDG_CACHE_HOME=$work "$bin/jaxtrain" forecast predict runs/demo/forecast sales.xlsx 2>&1 || true)
  grep "pip install openpyxl python-calamine" <<<"$message"
else
  "$bin/python" "$root/scripts/lowest_versions.py" >pins.txt
  uv_install "$wheel"
fi

if [ ${#tests[@]} -gt 0 ]; then
  uv_install "$wheel[coreml,dask,excel,postgres]" hypothesis polars pytest
  cd "$root"
  "$bin/pytest" --quiet -p no:cacheprovider "${tests[@]}"
fi

#!/usr/bin/env bash
# Print the path of a Python of the given version, such as 3.13. If the machine has none, micromamba
# installs one in the checkout.
set -euo pipefail
version=$1
own=$(cd "$(dirname "$0")/.." && pwd)/.venv-python-$version
pyenv_root=$(pyenv root 2>/dev/null || echo "${PYENV_ROOT:-$HOME/.pyenv}")

for python in "python$version" "$pyenv_root/versions/$version".*/bin/python "$own/bin/python"; do
  if [[ $("$python" --version 2>/dev/null) == "Python $version."* ]]; then
    exec "$python" -c 'import sys; print(sys.executable)'
  fi
done

if ! command -v micromamba >/dev/null; then
  echo "This check needs Python $version. Put python$version or micromamba on the path." >&2
  exit 1
fi
micromamba create --quiet --yes --prefix "$own" --channel conda-forge "python=$version" >&2
echo "$own/bin/python"

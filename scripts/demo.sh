#!/usr/bin/env bash
# Train a forecaster and a text-line recogniser. Arguments go to `jaxtrain demo`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
exec "$(cd "$root" && cd "${VENV:-.venv}" && pwd)/bin/jaxtrain" demo "$@"

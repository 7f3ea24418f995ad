#!/usr/bin/env bash
# Build the manual and the API reference into site/. Any warning is an error.
# This runs the notebooks, unless it or the tests have run them since the code last changed.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
bin=$(cd "${VENV:-.venv}" && pwd)/bin
PATH=$bin:$PATH mkdocs build --strict  # It lays signatures out with the ruff on its path.

#!/usr/bin/env bash
# Check the style of all code and the imports and types of the source.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
bin=${VENV:-.venv}/bin
"$bin/ruff" check .
"$bin/ruff" format --check .
"$bin/lint-imports" --no-logo
"$bin/mypy"

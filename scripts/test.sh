#!/usr/bin/env bash
# Run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
unset PYTHONDONTWRITEBYTECODE  # Or every process that a test starts compiles jaxtrain anew.
exec "${VENV:-.venv}/bin/python" -m pytest --quiet --numprocesses 2 --dist worksteal "$@"

#!/usr/bin/env bash
# Run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
unset PYTHONDONTWRITEBYTECODE  # Or every process that a test starts compiles jaxtrain anew.
export OPENBLAS_NUM_THREADS=1  # Its idle threads spin, on a core that the other worker needs.
exec "${VENV:-.venv}/bin/python" -m pytest --quiet --numprocesses 2 --dist worksteal "$@"

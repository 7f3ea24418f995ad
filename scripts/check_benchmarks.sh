#!/usr/bin/env bash
# Run each speed benchmark once on tiny made-up data, to show that it still works.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
printf 'benchmarks/%s.py\n' ocr_speed forecast_speed fit_speed scaling |
  xargs -P 2 -I {} "${VENV:-.venv}/bin/python" {} --quick

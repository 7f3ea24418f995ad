#!/usr/bin/env bash
# Hold the networks to their budgets of kernel launches. Then run each speed benchmark once on tiny
# made-up data, to show that it still works.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
{
  echo benchmarks/launches.py --budgeted
  printf 'benchmarks/%s.py --quick\n' ocr_speed forecast_speed fit_speed scaling supply
} | xargs -P 2 -L 1 "${VENV:-.venv}/bin/python"

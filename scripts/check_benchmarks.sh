#!/usr/bin/env bash
# Hold the networks to their budgets of kernel launches. Then run each speed benchmark once on tiny
# made-up data, to show that it still works.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
python=${VENV:-.venv}/bin/python
"$python" benchmarks/launches.py --budgeted &
launches=$!
printf 'benchmarks/%s.py\n' ocr_speed forecast_speed fit_speed scaling supply |
  XLA_FLAGS=--xla_backend_optimization_level=0 xargs -P 2 -I {} "$python" {} --quick
wait "$launches"

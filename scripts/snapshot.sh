#!/usr/bin/env bash
# Records the protos as released. It refuses to forget anything, unless given --force.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
folder=tests/compatibility
if [[ ${1:-} != --force ]]; then
  CI=1 "$python" -m pytest -q "$folder/test_protos.py" -k everything_released
fi
buf build protos --exclude-source-info -o "$folder/protos.binpb"

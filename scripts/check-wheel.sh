#!/usr/bin/env bash
# Builds the wheel with the oldest build tools that pyproject.toml allows, installs it with the oldest dependencies
# where no compiler can be found, and tests it there. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHON=${PYTHON:-$PWD/.venv/bin/python}
unset PYTHONPATH CC CXX
uv=("$PYTHON" -m uv --quiet)
oldest=("${uv[@]}" pip compile --python "$PYTHON" --only-binary :all: --resolution lowest-direct)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

build_tools='import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")'
"$PYTHON" -c "$build_tools" | "${oldest[@]}" - --output-file "$scratch/build.txt"
scripts/build-wheel.sh "$scratch" --build-constraints "$scratch/build.txt"
wheel=$(echo "$scratch"/restride-*manylinux*.whl)
"${oldest[@]}" pyproject.toml --extra s3 --extra gguf --output-file "$scratch/versions.txt"
"${uv[@]}" venv --python "$PYTHON" "$scratch/venv"

without_compiler=(env PATH="$scratch/venv/bin" RESTRIDE_TEST_WHEEL="$wheel")
"${without_compiler[@]}" "${uv[@]}" pip install --python "$scratch/venv/bin/python" --only-binary :all: \
  --constraint "$scratch/versions.txt" "$wheel[s3,gguf]" pytest pytest-asyncio pytest-timeout hypothesis uv
# The other files go through the wheel's server, and check-client.sh takes these two over both transports.
embedded_only='not ((test_layouts.py or test_packing.py) and (tcp or shm))'
"${without_compiler[@]}" python -m pytest -q tests/install/check_wheel.py tests/cli/test_{device,layout,options}.py \
  tests/compatibility/test_files.py tests/rpc/test_server.py tests/api/calls/test_{layouts,packing}.py \
  -k "$embedded_only" "$@"

#!/usr/bin/env bash
# Installs ./client alone, with the oldest or the newest dependencies that it declares, and runs its remote tests
# against servers from the full environment. Further arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
case ${1:-} in
  oldest) resolution=lowest-direct calls=(tests/api/calls tests/remote) ;;
  newest) resolution=highest calls=() ;;  # `make test` runs those on the newest dependencies.
  *) echo "usage: $0 oldest|newest [pytest's arguments]" >&2; exit 2 ;;
esac
shift
export RESTRIDE_TEST_SERVER_PYTHON=${PYTHON:-$PWD/.venv/bin/python}
uv=("$RESTRIDE_TEST_SERVER_PYTHON" -m uv --quiet)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
python=$scratch/venv/bin/python

"${uv[@]}" venv --python "$RESTRIDE_TEST_SERVER_PYTHON" "$scratch/venv"
"${uv[@]}" build --wheel --python "$python" --out-dir "$scratch" client
# Only wheels are allowed, and the client's own must be pure Python: so nothing needs a compiler.
install=("${uv[@]}" pip install --python "$python" --only-binary :all:)
"${uv[@]}" pip compile --python "$python" --only-binary :all: --resolution "$resolution" client/pyproject.toml \
  --output-file "$scratch/versions.txt"
"${install[@]}" --constraint "$scratch/versions.txt" "$scratch"/restride_client-*-py3-none-any.whl
grep -E '^(protobuf|grpcio|numpy)==' "$scratch/versions.txt"
if grep -E '^(grpcio-|prometheus|uvloop)' "$scratch/versions.txt"; then
  echo "the client pulls a dependency of the server" >&2
  exit 1
fi

"${install[@]}" --constraint "$scratch/versions.txt" \
  pytest pytest-asyncio pytest-timeout hypothesis aiohttp prometheus-client
"$python" -m pytest -q -k "not embedded" tests/compatibility/check_client_alone.py tests/compatibility/test_files.py \
  "${calls[@]}" tests/examples/test_async_service.py "$@"

#!/usr/bin/env bash
# Checks the fillers against a real Caffe2 runtime, which micromamba installs from conda-forge on the first run.
set -euo pipefail
cd "$(dirname "$0")/.."
runtime=$PWD/.tools/caffe2
if ! "$runtime/bin/python" -c 'import caffe2.python.workspace' 2>/dev/null; then
  if ! command -v micromamba >/dev/null; then
    echo "check-caffe2 needs micromamba: https://mamba.readthedocs.io" >&2
    exit 1
  fi
  # Caffe2's generated code needs an old protobuf, and its Python modules an old NumPy.
  micromamba create --yes --quiet --prefix "$runtime" --override-channels --channel conda-forge \
    python=3.9 pytorch-cpu=1.10 'protobuf<3.21' 'numpy<1.24' future six
fi
CAFFE2_PYTHON=$runtime/bin/python "${PYTHON:-.venv/bin/python}" -m pytest tests/caffe2_runtime/check_*.py "$@"

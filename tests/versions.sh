#!/usr/bin/env bash
# Runs the core tests on the oldest torch and Transformers that pyproject.toml allows, or on the newest.
# Each has an environment of its own under build/, of several GB, which is kept for the next time.
#
#   tests/versions.sh oldest|newest [PYTEST_OPTION ...]
set -euo pipefail
cd "$(dirname "$0")/.."

# Whole runs, the trainer, the sampler and the diffusion update, on one device.
core=(tests/test_{loop,trainer,engine,diffusion_updates}.py)

case ${1:-} in
  # The interpreter of that torch's Triton, which runs the kernels without a GPU, fails with NumPy 2.4.
  oldest) wanted="$(sed -nE 's/^ *"(torch|transformers)>=([0-9.]*[0-9]).*/\1==\2/p' pyproject.toml) numpy<2.4" ;;
  newest) wanted='torch transformers' ;;
  *) echo "Usage: $0 oldest|newest [PYTEST_OPTION ...]" >&2 && exit 2 ;;
esac
bin=build/$1/bin

"${PYTHON:-python3}" -m venv "build/$1"
# shellcheck disable=SC2086 # it holds several requirements
"$bin/pip" install --quiet --upgrade $wanted hypothesis pytest pytest-timeout \
  --editable '.[diffusion,ray]' --editable shim
"$bin/pip" list --format=freeze | grep -E '^(torch|triton|transformers|diffusers|peft)=='
OMP_NUM_THREADS=1 exec "$bin/pytest" "${core[@]}" "${@:2}"

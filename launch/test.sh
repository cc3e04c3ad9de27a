#!/usr/bin/env bash
# Installs what is missing and runs the tests. Arguments go to pytest: launch/test.sh -m quick
set -euo pipefail
cd "$(dirname "$0")/.."
launch/install.sh dev
# One worker more than cores, as some tests mostly wait. A file's tests stay together, since they share jobs.
cores=$(getconf _NPROCESSORS_ONLN)
exec .venv/bin/python -m pytest -n "$((cores < 6 ? cores + 1 : 6))" --dist loadfile --no-loadscope-reorder "$@"

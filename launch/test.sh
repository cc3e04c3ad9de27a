#!/usr/bin/env bash
# Installs what is missing and runs the tests. Arguments go to pytest: launch/test.sh -k resume
set -euo pipefail
cd "$(dirname "$0")/.."
launch/install.sh dev
exec .venv/bin/python -m pytest "$@"

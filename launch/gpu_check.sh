#!/usr/bin/env bash
# Runs the GPU tests and then the GPU benchmarks, on one GPU, in parts of under eight minutes each:
#   launch/gpu_check.sh [tests|bert|gpt2|modernbert|qwen3 ...] [--output_dir DIR] [--text FILE]
# It installs and downloads nothing. $PYTHON (default: that of .venv, or else python3) needs torch,
# transformers, pytest and pytest-timeout. Without a GPU, rehearse it with --toy --device cpu.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
[ -n "${PYTHON:-}" ] || [ -x "$python" ] || python=python3

export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 TOKENIZERS_PARALLELISM=false
# With more GPUs in sight, Trainer would use them all.
visible=${CUDA_VISIBLE_DEVICES-0}
export CUDA_VISIBLE_DEVICES=${visible%%,*}
exec "$python" -m benchmarks.gpu_check "$@"

#!/bin/bash
#SBATCH --job-name=prep
#SBATCH --array=0-7
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --output=prep-%A_%a.log
#
# `prep` as a job array. Activate the Python environment, then give this script the arguments of `prep`:
#
#   sbatch --array=0-31 slurm/prep-array.sbatch 'raw/*.jsonl.zst' --tokenizer tokenizer/ --out data/web
#
# When the array has ended, the same arguments with --finish drop any duplicates and write the manifest:
#
#   prep 'raw/*.jsonl.zst' --tokenizer tokenizer/ --out data/web --finish
#
# If tasks fail or time out, submit the array again: finished shards are kept.
set -euo pipefail

if (( SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1 != SLURM_ARRAY_TASK_COUNT )); then
  echo "error: --array must be a range without gaps, such as 0-31." >&2
  exit 2
fi
export RAYON_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}
exec prep --task "$(( SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN ))/$SLURM_ARRAY_TASK_COUNT" "$@"

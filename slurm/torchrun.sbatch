#!/bin/bash
#SBATCH --job-name=pretrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=pretrain-%j.log
#
# As pretrain.sbatch, for a site or a script of your own that needs torchrun:
#
#   sbatch slurm/torchrun.sbatch runs/web web.yaml --optim.lr=3e-4
set -euo pipefail

export RUN_FOLDER=$1  # pretrain expands the variable itself, so a $ in the name stays a $
shift
address=$(scontrol show node "$SLURMD_NODENAME" | grep -o 'NodeAddr=[^ ]*')
export MASTER_ADDR=${address#*=} MASTER_PORT=$(( 20000 + RANDOM % 10000 ))
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600  # by default torchrun kills its workers 30 s into their save

# In single quotes, so that each node fills in its own number. Unless it is listed, SIGUSR1 kills torchrun.
node='exec torchrun --nnodes="$SLURM_NNODES" --node-rank="$SLURM_NODEID" --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" \
  --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" --signals-to-handle=SIGTERM,SIGINT,SIGUSR1 \
  --no-python pretrain "$@"'
exec pretrain supervise "$RUN_FOLDER" -- \
  srun --export=ALL --wait=10 --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c "$node" node "$@" --out='$RUN_FOLDER'

#!/usr/bin/env bash
# Runs launch/main.py once on each node of a Slurm job. From the checkout:
#
#   sbatch --nodes=4 --gpus-per-node=8 launch/slurm.sh --config=wmt14_big --workdir=runs/big
#   launch/slurm.sh --dry-run --config=wmt14_big    # only prints the srun command
#
# The same option on sbatch's command line overrides a default below. --mem excludes --mem-per-cpu
# and --mem-per-gpu: to use those, put SBATCH_MEM_PER_NODE=0 before sbatch. In place of
# --cpus-per-gpu, which excludes --cpus-per-task, give the product as --cpus-per-task.
# ADVTEXT_PYTHON and ADVTEXT_PORT replace the interpreter and the port.
#
#SBATCH --job-name=advtext
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@180
set -euo pipefail

python=${ADVTEXT_PYTHON:-.venv/bin/python}
port=${ADVTEXT_PORT:-$((20000 + ${SLURM_JOB_ID:-0} % 10000))} # jobs may share a node

run=(exec) first=FIRST_NODE
if [[ ${1:-} == --dry-run ]]; then
    run=(printf '%q ')
    shift
    trap echo EXIT
elif [[ -z ${SLURM_JOB_NODELIST:-} ]]; then
    echo "slurm.sh: there is no Slurm job here. Submit this file with sbatch." >&2
    exit 2
else
    first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
fi

# Only the task knows its index, so its own shell adds the flag. From Slurm 22.05, srun does not
# inherit --cpus-per-task.
task='exec "$@" "--distributed=$0,$SLURM_NTASKS,$SLURM_PROCID"'
"${run[@]}" srun --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    bash -c "$task" "$first:$port" "$python" launch/main.py "$@"

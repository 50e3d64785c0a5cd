#!/bin/sh
# Slurm runs this after a node of `mesh slurm run`. A cancelled srun kills its tasks outright, so
# they cannot remove their run directory, spilled objects and all, themselves.
for temp in "${MESH_TMPDIR:-${TMPDIR:-/tmp}}" /tmp; do
    own=$temp/mesh-$(id -u)
    if [ -O "$own" ] && [ ! -L "$own" ]; then
        rm -rf -- "$own/slurm-${SLURM_JOB_ID:?}.${SLURM_STEP_ID:?}"
    fi
done

#!/bin/sh
# Prints RANK CPUS@GPUS. The GPUs are found as CUDA would find them: it numbers the devices that
# open, and keeps those that the variable names.
while read -r key value; do
    [ "$key" != Cpus_allowed_list: ] || cpus=$value
done </proc/self/status

gpus='' index=0
for gpu in 0 1 2 3; do
    { true <"/dev/gpu$gpu"; } 2>/dev/null || continue
    case ,${CUDA_VISIBLE_DEVICES-}, in *,$index,*) gpus=$gpus,$gpu ;; esac
    index=$((index + 1))
done
echo "$SLURM_PROCID $cpus@${gpus#,}"

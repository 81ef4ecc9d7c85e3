#!/bin/sh
# usage: batch.sh LINES TASK
# Runs TASK with each line of flags, through srun and then steprun, and prints SRUN|STEPRUN:
# what the tasks printed, in the order of their ranks, or "refused".
set -uf

result() {
    if tasks=$("$@" </dev/null); then
        echo "$tasks" | sort -n | while read -r _ place; do printf '%s ' "$place"; done
    else
        printf refused
    fi
}

while read -r flags; do
    # shellcheck disable=SC2086 # The flags are words.
    echo "$(result srun --immediate=120 $flags "$2")|$(result steprun $flags "$2")"
done <"$1"

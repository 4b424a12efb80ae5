#!/bin/sh
# One task for each station.
awk -v station="$GRIDLB_TASK_ID" '{ sum += $1 } END { printf "station %d: %.1f\n", station, sum / NR }' \
    "results/clean/station-$GRIDLB_TASK_ID.txt" > mean.txt

#!/bin/sh
# Forecasts demand.txt by exponential smoothing with weight $1, and records the mean squared error.
awk -v weight="$1" '
    NR == 1 { level = $1; next }
    { miss = $1 - level; sum += miss * miss; level += weight * miss }
    END { printf "%d %s\n", sum / (NR - 1), weight }
' demand.txt > error.txt

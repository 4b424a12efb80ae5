#!/bin/sh
# Which smoothing weight forecasts demand best? One task tries each.
set -eu
cd "$(dirname "$0")"
rm -rf results

gridlb run --each-line weights.txt --input demand.txt --results results forecast.sh
sort -n results/*/error.txt | awk 'NR == 1 { print "best weight:", $2 }'

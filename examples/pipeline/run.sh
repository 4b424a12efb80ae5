#!/bin/sh
# Cleans the readings, averages each station's, and reports. Each stage's input is made by the one before.
set -eu
cd "$(dirname "$0")"
rm -rf results

clean=$(gridlb submit --input readings.csv --results results/clean clean.sh)
means=$(gridlb submit --after "$clean" --array 1-3 --input results/clean --results results/means mean.sh)
report=$(gridlb submit --after "$means" --input results/means --results results/report report.sh)

gridlb wait "$clean" "$means" "$report"
cat results/report/report.txt

#!/bin/sh
# Cleans the readings, averages each station's, and reports. No stage's input exists when it is submitted, but the first's.
set -eu
cd "$(dirname "$0")"
rm -rf results

clean=$(gridlb submit --input readings.csv --results results/clean clean.sh)
means=$(gridlb submit --after "$clean" --array 1-3 --input results/clean --results results/means mean.sh)
report=$(gridlb submit --after "$means" --input results/means --results results/report report.sh)

gridlb wait "$report"
cat results/report/report.txt

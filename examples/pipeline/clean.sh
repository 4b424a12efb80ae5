#!/bin/sh
# Drops the heading and the missing readings, and gives each station a file.
awk -F, 'NR > 1 && $2 != "NA" { print $2 > ("station-" $1 ".txt") }' readings.csv

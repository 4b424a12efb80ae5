#!/bin/sh
# Lists the stations, warmest first.
sort -k 3 -n -r results/means/*/mean.txt > report.txt

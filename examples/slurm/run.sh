#!/bin/sh
# `gridlb submit` stands where `sbatch` did.
set -eu
cd "$(dirname "$0")"
rm -rf logs counts

job=$(gridlb submit primes.sbatch)
gridlb wait "$job"
awk '{ sum += $1 } END { print sum, "primes below 40000" }' counts/*.txt

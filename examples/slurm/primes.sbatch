#!/bin/sh
#SBATCH --job-name=primes
#SBATCH --array=0-3%2            # four blocks, two at a time
#SBATCH -N 1
#SBATCH -c 1
#SBATCH --mem=100
#SBATCH -t 0-0:10
#SBATCH -o logs/%x-%A_%a.out
#SBATCH --mail-type=END,FAIL
##SBATCH --gres=gpu:1

cd "$SLURM_SUBMIT_DIR" || exit
mkdir -p counts
echo "block $SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT, on $SLURM_CPUS_PER_TASK core"

awk -v from=$((SLURM_ARRAY_TASK_ID * 10000)) 'BEGIN {
    for (n = from; n < from + 10000; n++) {
        for (d = 2; d * d <= n && n % d; d++) continue
        count += (n > 1 && d * d > n)
    }
    print count
}' > "counts/$SLURM_ARRAY_TASK_ID.txt"

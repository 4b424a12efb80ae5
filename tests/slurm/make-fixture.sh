#!/bin/bash
# Writes site-VERSION.tar.gz beside this script: a Slurm site's state directory as that release leaves it.
# releases.rs opens it with today's build, so one that has been released is never made again. Run it as root, with
# Debian's slurm-wlm and munge installed.
#
#   tests/slurm/make-fixture.sh /path/to/gridlb
set -euo pipefail

# Nothing of this machine may get in: not its name, and not the caller's variables. The namespaces also end the
# cluster and its jobs when the script ends.
if [[ -z ${ISOLATED-} ]]; then
    exec env -i ISOLATED=1 PATH=/usr/sbin:/usr/bin:/sbin:/bin \
        unshare --uts --net --pid --fork --mount-proc --kill-child "$0" "$(realpath "${1:?name the gridlb binary}")"
fi
hostname fixture
here=$(realpath "$(dirname "$0")")
archive=$here/site-$("$1" --version | cut -d' ' -f2).tar.gz
# The test puts another name of the same length in its place.
root=/tmp/gridlb-slurm-fixture.000000
mkdir -m 755 $root
trap 'kill -9 "${cluster-}"; wait "${cluster-}" 2> /dev/null || true; rm -rf $root' EXIT
mkdir -p $root/{a/work,notes,shared}
install -m 755 "$1" $root/gridlb
chown -R slurm: $root
cd $root/a/work

user=(setpriv --reuid slurm --regid slurm --clear-groups env -i PATH=/usr/bin:/bin "SLURM_CONF=$root/cluster/slurm.conf")
gridlb() { "${user[@]}" $root/gridlb --dir $root/a/state "$@"; }
has_idle_nodes() { [[ $("${user[@]}" sinfo -h -p main -t idle -o %D/%t) == 3/idle ]]; }
has_one_batch_job() { [[ $("${user[@]}" squeue -h -t "$1" | wc -l) == 1 ]]; }
is_explained_by() { [[ $(gridlb explain "$(< "$root/notes/$1")") == *"$2"* ]]; }
prints() { [[ $(gridlb logs "$(< "$root/notes/$1")") == "$2" ]]; }

# Each job notes its start in one file, so that a second start would show.
submit() {
    gridlb submit --name "$1" --results "$1" -- /bin/sh -c \
        "echo $1 >> $root/shared/starts; echo $1 began; ${2-true}; echo $1 > product" > "$root/notes/$1"
}

eventually() {
    for _ in {1..600}; do
        if "$@" &> /dev/null; then return 0; fi
        sleep 0.1
    done
    echo "gave up waiting for: $*" >&2
    return 1
}

unshare --pid --fork --mount-proc --kill-child "$here/cluster.sh" $root/cluster &> $root/cluster.log &
cluster=$!
eventually test -e $root/cluster/controller.pid
eventually has_idle_nodes
"${user[@]}" $root/gridlb --dir $root/a/state agent --name a --listen 127.0.0.1:0 --speed 1 --slurm --cores 3 &
agent=$!
eventually gridlb status

# This one ends while the agent is down, so only its files in the state directory say how.
submit ended "until [ -e $root/shared/gate ]; do sleep 0.05; done"
eventually prints ended 'ended began'
# This one never ends, since its node goes with the cluster.
submit running 'sleep 600'
eventually prints running 'running began'
# Slurm queues this one, which uses up the site's three cores. So the last stays in the site's own queue.
"${user[@]}" scontrol update PartitionName=main State=DOWN
submit queued
eventually is_explained_by queued 'Slurm has it as job'
submit waiting
"${user[@]}" squeue -h -t pending -o %j > $root/notes/queued-batch-job

kill $agent
wait $agent || true
touch $root/shared/gate
eventually has_one_batch_job completed
has_one_batch_job pending
rm -f ../state/machine

# The test edits the store's bytes, which it could not do under a log's checksums.
[[ ! -s ../state/store.db-wal ]]
tar -C $root --sort=name --numeric-owner --owner=0 --group=0 --exclude='a/state/slurm/gridlb-*' -c a notes shared |
    gzip -9n > "$archive"
echo "wrote $archive"

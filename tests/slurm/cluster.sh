#!/bin/bash
# A Slurm cluster of three two-core nodes in DIR, whose daemons run as the account `slurm`.
# It must be the first process of namespaces of its own, so that ending it ends them all:
#
#   unshare --net --pid --fork --mount-proc --kill-child tests/slurm/cluster.sh DIR [SLURM.CONF LINE]...
#
# The controller stays down while DIR/outage exists.
set -euo pipefail
((BASHPID == 1))
dir=$1
shift

# Slurm resolves no name while loopback's own address is the only one.
ip link set lo up
ip address add 10.9.0.1/32 dev lo

mkdir -p "$dir"/{state,n1,n2,n3}
cd "$dir"
head -c 128 /dev/urandom > munge.key
chmod 600 munge.key
echo 'NodeName=n3 Name=gpu File=/dev/zero,/dev/full' > gres.conf
cat > slurm.conf <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=slurm
SlurmdUser=slurm
AuthInfo=socket=$dir/munge.socket
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/%n
SlurmctldPidFile=$dir/controller.pid
SlurmdPidFile=$dir/%n.pid
SlurmctldLogFile=$dir/controller.log
SlurmdLogFile=$dir/%n.log
MailProg=/bin/true
MessageTimeout=5
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
ReturnToService=2
NodeName=DEFAULT CPUs=2 RealMemory=2000
NodeName=n1 NodeAddr=127.0.0.1 Port=7001
NodeName=n2 NodeAddr=127.0.0.1 Port=7002
NodeName=n3 NodeAddr=127.0.0.1 Port=7003 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES MaxTime=1-0
PartitionName=short Nodes=n1 MaxTime=10
END
printf '%s\n' "$@" >> slurm.conf
chown -R slurm: .
export SLURM_CONF=$dir/slurm.conf

unprivileged() { setpriv --reuid slurm --regid slurm --init-groups "$@"; }
unprivileged munged --force --key-file "$dir/munge.key" --pid-file "$dir/munge.pid" \
    --log-file "$dir/munge.log" --seed-file "$dir/munge.seed" --socket "$dir/munge.socket"
for node in n1 n2 n3; do unprivileged slurmd -D -N $node & done
while :; do
    [[ -e outage ]] || unprivileged slurmctld -D || :
    sleep 0.1
done

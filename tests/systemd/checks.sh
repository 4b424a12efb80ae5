#!/bin/bash
# Runs inside the virtual machine of run.sh. It boots systemd there, and checks tasks' cgroups, restarts and logouts.
# shellcheck disable=SC2016
set -euo pipefail
# shellcheck source=tests/common.sh
. /opt/common.sh

boot() {
    mkdir -p /var/etc/{gridlb,systemd/system,systemd/user} /home/{ada,bob} /var/lib
    cp -a /etc/{alternatives,dbus-1,group,ld.so.cache,login.defs,nsswitch.conf,pam.d,passwd,security} /var/etc
    mount --bind /var/etc /etc
    printf '%s\n' 'ada:*:2001:2001::/home/ada:/bin/sh' 'bob:*:2002:2002::/home/bob:/bin/sh' >> /etc/passwd
    printf '%s\n' ada:x:2001: bob:x:2002: >> /etc/group
    chown 2001:2001 /home/ada
    chown 2002:2002 /home/bob
    systemd-id128 new > /etc/machine-id
    echo 'name = "shared"' > /etc/gridlb/gridlb.toml
    for kind in system user; do sed 's|/usr/bin/gridlb|/opt/gridlb|' /opt/$kind.service > /etc/systemd/$kind/gridlb.service; done
    env container=other unshare --pid --fork --mount-proc /lib/systemd/systemd --unit=basic.target --show-status=no --log-level=err &
    wait_until "systemd has started" pgrep --parent $! --exact systemd
    init=$(pgrep --parent $! --exact systemd)
    wait_until "systemd answers" on systemctl start dbus systemd-logind
}

# on COMMAND...: as root, outside any login.
on() { nsenter --target "$init" --pid --mount env PATH=/opt:/usr/sbin:/usr/bin "$@"; }

# as USER LINE: logs in, types the line, and logs out.
as() {
    on systemd-run --quiet --wait --pipe --collect runuser --login "$1" --command "PATH=/opt:/usr/bin; ${2//\$/\$\$}" < /dev/null
}

is_forgotten() { on test ! -e "/run/systemd/users/$1"; }
has_no_scopes() { [[ -z $(find /sys/fs/cgroup -name 'gridlb-*.scope') ]]; }

# start_job USER: its job makes a file in /dev/shm, and succeeds if that is there when end_job lets it go on.
start_job() {
    rm -f "/home/$1/"{go,cgroup}
    job=$(as "$1" "gridlb submit --memory 64M --workdir . -- sh -c 'touch /dev/shm/$1
        cut -d: -f3 /proc/self/cgroup > cgroup; until [ -e go ]; do sleep 0.5; done; rm /dev/shm/$1'
        until [ -s cgroup ]; do sleep 0.1; done")
    cgroup=/sys/fs/cgroup$(cat "/home/$1/cgroup")
    echo "$cgroup"
    [[ $cgroup == */gridlb-tasks-*.scope/task-* ]] || fail "the job has no cgroup of its own"
}

end_job() {
    [[ $(cat "$cgroup/memory.max") != max ]] || fail "the job has lost its limit"
    as "$1" "touch go && gridlb wait $job" || fail "the job did not succeed"
}

boot
trap '(($? == 0)) || on journalctl --no-pager --lines 40; kill -KILL $init' EXIT

say "The system service restarts under a running job"
on systemctl start gridlb
wait_until "the service answers" on gridlb status
start_job bob
on systemctl restart gridlb
wait_until "the service answers again" on gridlb status

say "A logout takes the shared memory of a user without jobs, and not that of a running job"
as ada "touch /dev/shm/ada"
wait_until "logind has cleaned up after ada, who logged out after bob" is_forgotten 2001
on test ! -e /dev/shm/ada || fail "a logout removes nothing here, so nothing is proved"
end_job bob
wait_until "bob's extra session has ended with his job" is_forgotten 2002

say "An ordinary user's agent, whose guests have the lowest weight"
on loginctl enable-linger ada
as ada "GRIDLB_DIR=~/site gridlb start --name own --listen 127.0.0.1:0 --join $(on gridlb invite)"
for line in "bob gridlb run --site own" "ada GRIDLB_DIR=~/site gridlb run --site shared"; do
    guest=/sys/fs/cgroup$(as "${line%% *}" "${line#* } -- cut -d: -f3 /proc/self/cgroup")
    echo "$guest"
    [[ $guest =~ ^/sys/fs/cgroup(/.*/user@2001.service)?/gridlb-guests-[^/]*/task- ]] || fail "a guest is not in the guests' scope"
    [[ $(cat "${guest%/*}/cpu.weight") == 1 ]] || fail "guests do not have the lowest weight"
done

say "No cgroup outlasts the agents and their keepers"
as ada "GRIDLB_DIR=~/site gridlb stop"
on systemctl stop gridlb
wait_until "the scopes are gone" has_no_scopes

say "The user service restarts under a running job"
rm -r /var/lib/gridlb
as ada "gridlb start --listen 127.0.0.1:0 > /dev/null && gridlb stop && systemctl --user start gridlb"
wait_until "the user service answers" as ada "gridlb status"
start_job ada
as ada "systemctl --user restart gridlb"
wait_until "the user service answers again" as ada "gridlb status"
end_job ada

say "All is well"

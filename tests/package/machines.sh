# Two Debian machines, `lab` and `server`, for check.sh. Each boots systemd in namespaces of its own. They
# share /home and one link, and end a user's processes at logout.
# shellcheck shell=bash

work=$(mktemp -d /var/tmp/gridlb-package.XXXXXX)
declare -A spawner=()

# on MACHINE COMMAND...: as root, outside any login.
on() {
    local init
    init=$(pgrep --parent "${spawner[$1]}" --exact systemd) || return
    nsenter --target "$init" --all env -i PATH=/usr/sbin:/usr/bin "${@:2}"
}

# as USER@MACHINE LINE [OPTION]...: logs in, types the line, and logs out. The options go to systemd-run.
as() {
    on "${1#*@}" timeout 120 systemd-run --quiet --wait --pipe --collect "${@:3}" runuser --login "${1%@*}" --command "${2//\$/\$\$}" < /dev/null
}

# The control groups that a machine's systemd manages. Two that shared them would end each other's services.
cgroups() {
    grep -E '^\S+ \S+ (cgroup2 |cgroup .*name=systemd)' /proc/mounts | cut -d' ' -f2 | sed "s|\$|/gridlb-$$-$1|"
}

boot() {
    (
        for group in $(cgroups "$1"); do mkdir "$group" && echo 0 > "$group/cgroup.procs"; done
        # Without its own filter, so that the machines have every system call that this kernel has.
        SYSTEMD_SECCOMP=0 exec systemd-nspawn --quiet --boot --register=no --keep-unit --resolv-conf=off \
            --directory "$work/$1" --machine "gridlb-$$-$1" --hostname "$1" --timezone=off --link-journal=no \
            --network-namespace-path "/run/netns/gridlb-$$-$1" --bind "$work/home:/home" --bind-ro "$dist:/dist"
    ) < /dev/null > "$work/$1.console" 2>&1 &
    spawner[$1]=$!
    wait_until "$1 has booted" on "$1" systemctl is-active multi-user.target
}

halt() {
    kill "${spawner[$1]}" || true
    wait "${spawner[$1]}" || true
    unset "spawner[$1]"
    for group in $(cgroups "$1"); do find "$group" -depth -type d -exec rmdir {} + || true; done
}

clean_up() {
    local status=$? machine
    for machine in "${!spawner[@]}"; do
        ((status == 0)) || on "$machine" journalctl --no-pager --lines 40 || tail "$work/$machine.console"
        halt "$machine"
    done
    for machine in lab server; do ip netns delete "gridlb-$$-$machine" 2> /dev/null || true; done
    rm -rf --one-file-system "$work"
}

make_machines() {
    local release machine user number=0
    # shellcheck source=/dev/null
    release=$(. /etc/os-release && echo "$VERSION_CODENAME")
    chmod 755 "$work"
    mmdebstrap --quiet --variant=essential --dpkgopt=force-unsafe-io \
        --include=systemd-sysv,dbus-user-session,polkitd,libnss-systemd,libnss-myhostname,passwd \
        --include=man-db,bash-completion,curl,procps "$release" "$work/lab"
    printf '[Login]\nKillUserProcesses=yes\nUserStopDelaySec=0\n' > "$work/lab/etc/systemd/logind.conf"
    # No name server is ever asked.
    printf 'passwd: files systemd\ngroup: files systemd\nhosts: files myhostname\n' > "$work/lab/etc/nsswitch.conf"
    for user in ada bob; do chroot "$work/lab" useradd --create-home --shell /bin/bash $user; done
    mv "$work/lab/home" "$work/home"
    cp --archive "$work/lab" "$work/server"

    for machine in lab server; do ip netns add "gridlb-$$-$machine"; done
    ip -netns "gridlb-$$-lab" link add eth0 type veth peer name eth0 netns "gridlb-$$-server"
    for machine in lab server; do
        echo $machine > "$work/$machine/etc/hostname"
        ip -netns "gridlb-$$-$machine" address add "192.0.2.$((++number))/24" dev eth0
        for link in lo eth0; do ip -netns "gridlb-$$-$machine" link set $link up; done
        boot $machine
    done
}

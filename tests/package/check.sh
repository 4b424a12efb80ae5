#!/bin/bash
# Installs the tarball and the Debian package on two fresh machines, and uses them as the README and
# docs/install.md say. Needs root, mmdebstrap, systemd-nspawn and lintian.
#
#   packaging/build.sh && sudo tests/package/check.sh
# shellcheck disable=SC2016
set -euo pipefail
cd "$(dirname "$0")/../.."
. tests/common.sh
dist=$PWD/target/dist
. tests/package/machines.sh
trap clean_up EXIT

# expect WORDS COMMAND...: it succeeds and prints them.
expect() {
    local output
    output=$("${@:2}" 2>&1) || fail "${*:2} failed: $output"
    [[ $output == *"$1"* ]] || fail "${*:2} did not say \"$1\": $output"
}

# section FILE HEADING: the lines of the first code block under it.
section() {
    awk -v heading="$2" '/^#/ && !code { here = substr($0, index($0, " ") + 1) == heading }
        /^```/ { if (here && code) exit; code = !code; next } here && code' "$1" | sed 's/  *# .*//' | grep .
}

# demo USER@MACHINE [OPTION]...: runs to its end, and serves its dashboard meanwhile.
demo() {
    local visit='until url=$(grep -o "http://[0-9.:]*" demo.log); do jobs -r | grep -q . || break; sleep 0.1; done
        curl -fsS "$url/" | grep -q "<title>gridlb" && wait $!; status=$?; cat demo.log; exit $status'
    expect "ran exactly once" as "$1" "gridlb demo --sites 3 > demo.log 2>&1 & $visit" "${@:2}"
}

# outlasts USER@MACHINE COMMAND...: a job that runs during the command ends well, having started once.
outlasts() {
    local id gate=/home/${1%@*}/gate
    id=$(as "$1" "rm -f $gate*; gridlb submit --workdir . -- sh -c 'echo >> $gate.starts; until rm $gate; do sleep 0.1; done'")
    wait_until "the job runs" on "${1#*@}" test -e "$gate.starts"
    "${@:2}"
    wait_until "the agent is back" as "$1" "gridlb status"
    as "$1" "touch $gate && gridlb wait $id && test \$(wc -l < $gate.starts) = 1" || fail "a job did not outlast: ${*:2}"
}

has_no_login() { ! on "$1" loginctl list-sessions --no-legend | grep -v manager | grep -q .; }

say "The files"
(cd "$dist" && sha256sum --check --quiet SHA256SUMS)
lintian --allow-root --fail-on error,warning "$dist"/*.deb
make_machines

say "The tarball, without root"
as ada@lab "mkdir -pm 700 .local/share tools && ln -s ~/tools .local/bin && cp /dist/*.tar.gz ."
as ada@lab "set -e; $(section docs/install.md "The tarball")"
as ada@lab 'test -x tools/gridlb && test $(stat -c %a .local/share) = 700' || fail "it changed the user's folders"
expect "statically linked" as ada@lab 'ldd ~/.local/bin/gridlb'
expect "gridlb site drain hpc" as ada@lab "man gridlb-site-drain"

say "The README's two machines, with one home and a logout after each command"
as ada@server "setsid --fork sleep 1000 > /dev/null 2>&1"
mapfile -t steps < <(section README.md "Two machines")
((${#steps[@]} <= 3)) || fail "the README takes ${#steps[@]} commands"
began=$EPOCHREALTIME token=
for step in "${steps[@]}"; do
    echo "$step"
    line=${step#*\$ }
    output=$(as "ada@${step%%\$*}" "${line/TOKEN/$token}")
    echo "$output"
    token=${output##* }
done
echo "That took $(((${EPOCHREALTIME//[.,]/} - ${began//[.,]/}) / 1000)) ms."
[[ $output == server ]] || fail "the job did not run on the other machine"
for machine in lab server; do wait_until "the logout is over" has_no_login $machine; done
! on server pgrep --exact sleep || fail "a logout ends no process here, so nothing is proved"
expect lab as ada@server "gridlb run --site lab -- hostname"
as ada@server "gridlb doctor"
outlasts ada@lab as ada@lab "gridlb stop && gridlb start"

say "The user service"
as ada@server "set -e; $(section docs/install.md "At boot")"
wait_until "the service answers" as ada@server "gridlb status"
outlasts ada@server as ada@server "systemctl --user restart gridlb"
halt server && boot server
wait_until "the agent has started with no login" on server pgrep --uid ada --full "gridlb agent"
expect server as ada@lab "gridlb run --site server -- hostname"

say "An older Linux: no system call that came after 3.10, and names that only NSS modules know"
newer=(finit_module sched_setattr sched_getattr renameat2 seccomp getrandom memfd_create bpf execveat userfaultfd
    membarrier mlock2 copy_file_range preadv2 pwritev2 statx rseq pidfd_send_signal io_uring_setup open_tree
    move_mount fsopen fsconfig fsmount fspick pidfd_open clone3 close_range openat2 pidfd_getfd faccessat2
    epoll_pwait2 mount_setattr landlock_create_ruleset landlock_add_rule landlock_restrict_self)
old=(--property "SystemCallFilter=~${newer[*]}" --property SystemCallErrorNumber=ENOSYS)
demo ada@lab "${old[@]}"
on lab install /home/ada/.local/bin/gridlb /opt/gridlb
expect '"user": "visitor"' on lab systemd-run --quiet --wait --pipe "${old[@]}" --property DynamicUser=yes \
    --property User=visitor --working-directory /tmp --setenv GRIDLB_DIR=/tmp/site sh -ec '
    /opt/gridlb start --listen unlisted.localhost:0
    /opt/gridlb status 2>&1 | grep -q "cannot confine guests"
    mkdir work && cd work && echo in > input
    /opt/gridlb run --input input --results out -- cp input copy
    cmp input out/copy
    /opt/gridlb show 1 --json'

say "The Debian package"
on server sh -c 'dpkg --install /dist/*.deb'
expect "" on server systemd-analyze verify gridlb.service
[[ $(on server systemctl is-active gridlb) == inactive ]] || fail "the package founded a grid by itself"
demo bob@server
expect --each-line as bob@server '. /usr/share/bash-completion/completions/gridlb
    COMP_WORDS=(gridlb submit --ea) COMP_CWORD=2; _gridlb gridlb --ea submit; echo "${COMPREPLY[@]}"'
# As on a machine that only shares the home of someone who has enabled it.
as bob@server 'systemctl --user start gridlb'
wait_until "the service has found no site" as bob@server '[[ $(systemctl --user is-active gridlb) == inactive ]]'

say "The AppArmor profile, only where the parser takes it"
on server test ! -e /etc/apparmor.d/gridlb || fail "a profile was installed without AppArmor"
# The machines share this kernel, so stand-ins record what would be loaded into it.
with_parser() {
    on server sh -ec 'mkdir -p /etc/apparmor.d; rm -f /run/parser.log; ln -sf /bin/true /usr/bin/aa-enabled
        printf "#!/bin/sh\necho \"\$*\" >> /run/parser.log\nexit $0\n" > /usr/sbin/apparmor_parser
        chmod +x /usr/sbin/apparmor_parser; dpkg --install /dist/*.deb' "$1"
}
with_parser 1
on server test ! -e /etc/apparmor.d/gridlb || fail "a profile was installed that AppArmor cannot parse"
with_parser 0
expect "userns," on server cat /etc/apparmor.d/gridlb
expect "--replace /etc/apparmor.d/gridlb" on server cat /run/parser.log

say "The system service"
as ada@server "systemctl --user disable --now gridlb"
on server sh -c 'echo "name = \"shared\"" >> /etc/gridlb/gridlb.toml'
on server sed -i "s/^GRIDLB_JOIN=/&$(as ada@lab "gridlb invite")/" /etc/gridlb/environment
on server systemctl enable --now gridlb
wait_until "the service answers" as bob@server "gridlb status"
expect "sudo systemctl stop" on server sh -c '! gridlb stop'
expect "sudo systemctl start" as bob@server '! gridlb start'
expect bob as bob@server "gridlb run --site shared -- id -un"
expect nobody as ada@lab "gridlb run --site shared -- id -un"
outlasts bob@server on server systemctl restart gridlb
before=$(on server systemctl show --property MainPID gridlb)
outlasts bob@server on server sh -c 'dpkg --install /dist/*.deb'
[[ $(on server systemctl show --property MainPID gridlb) != "$before" ]] || fail "an upgrade kept the old agent"
on server dpkg --purge gridlb
on server sh -ec 'test ! -e /etc/gridlb; test -e /var/lib/gridlb/store.db; ! systemctl is-active gridlb'
expect "--remove /etc/apparmor.d/gridlb" on server cat /run/parser.log
on server test ! -e /etc/apparmor.d/gridlb || fail "a purge left the AppArmor profile"

say "All is well"

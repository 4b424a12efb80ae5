#!/bin/bash
# Runs gridlb under this machine's systemd and logind, in a virtual machine with cgroup v2. The checks are in checks.sh.
#
#   tests/systemd/run.sh GRIDLB
set -euo pipefail
here=$(dirname "$(realpath "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/files"
strip -o "$work/files/gridlb" "$1"
cp "$here/checks.sh" "$here/../common.sh" "$here"/../../packaging/*.service "$work/files"

# The virtual machine takes one program, so the files go at the end of a script that unpacks them.
# shellcheck disable=SC2016
printf '#!/bin/sh\nmkdir /opt && tail -n +3 "$0" | tar -x -C /opt; exec /opt/checks.sh\n' > "$work/program"
tar -c -C "$work/files" . >> "$work/program"
"$here/../old-kernel/run.sh" "$work/program"

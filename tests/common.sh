# What the test scripts share.
# shellcheck shell=bash

say() { printf '\n== %s\n' "$*"; }
fail() { echo "FAILED: $*" >&2; exit 1; }

# wait_until WHAT COMMAND...
wait_until() {
    local deadline=$((SECONDS + 120))
    until "${@:2}" > /dev/null 2>&1; do
        ((SECONDS < deadline)) || fail "gave up waiting until $1"
        sleep 0.2
    done
}

#!/bin/sh
# Starts a container's agent: `found SITES` founds a grid of that many, and `join` joins it. Further
# arguments go to the agent.
set -eu

token=/invitation/token

# Leaves an invitation with one use for each site that has yet to join.
invite() {
    until status=$(gridlb status --json 2>/dev/null); do sleep 0.1; done
    missing=$(($1 - $(echo "$status" | grep -o '"name":' | wc -l)))
    [ "$missing" -gt 0 ] || return 0
    umask 077
    gridlb invite --uses "$missing" --expires 10m > $token.new
    mv $token.new $token
}

case ${1-} in
found)
    # Orphaned at once, so that the container's init reaps it.
    (invite "$2" &)
    shift 2
    ;;
join)
    # Only a site's first start spends the token. If it has expired, the founder's next start writes another.
    until [ -e $token ]; do sleep 0.1; done
    GRIDLB_JOIN=$(cat $token)
    export GRIDLB_JOIN
    shift
    ;;
*)
    echo "usage: start-site found SITES [OPTION]... | start-site join [OPTION]..." >&2
    exit 2
    ;;
esac

# A container's address can change when it restarts, and its name cannot.
exec gridlb agent --reset --advertise "$(hostname):7411" --cores 2 --speed 1 --share /shared "$@"

#!/bin/bash
# Takes the grid of compose.yaml through a crash and a partition while it works, and checks that no task
# is lost or repeated. It is a compose project of its own, and removes all of it but the image.
# With GRIDLB_SAVE_BINARY, it also copies the image's gridlb to that path.
set -euo pipefail
cd "$(dirname "$0")/../.."
. tests/common.sh

export COMPOSE_PROJECT_NAME=gridlb-failover
# Any free port.
export GRIDLB_DASHBOARD_PORT=0
network=${COMPOSE_PROJECT_NAME}_default
sites=(oslo lima cairo perth kyoto)
tasks=60

if docker compose version > /dev/null 2>&1; then
    compose() { docker compose "$@"; }
else
    compose() { docker-compose "$@"; }
fi

container() {
    docker ps --all --quiet --filter "label=com.docker.compose.project=$COMPOSE_PROJECT_NAME" \
        --filter "label=com.docker.compose.service=$1"
}

at() { docker exec "$(container "$1")" "${@:2}"; }

# role SITE master|backup: who holds it, as that site sees it.
role() { at "$1" gridlb status --json | grep -o "\"$2\": *\"[a-z]*\"" | cut -d'"' -f4; }

# Whether these sites have the same master and backup, and see just as many sites up. Sets `agreed`.
agree() {
    local site view first=
    for site; do
        view=$(at "$site" gridlb status --json | tr -d ' \n') || return
        [[ $(grep -o '"state":"up"' <<< "$view" | wc -l) -eq $# ]] || return
        view=$(grep -o '"master":"[a-z]*","backup":"[a-z]*"' <<< "$view") || return
        [[ $view == "${first:=$view}" ]] || return
    done
    agreed=$first
}

all_but() { printf '%s\n' "${sites[@]}" | grep -vxF "$(printf '%s\n' "$@")"; }
healthy() { [[ $(docker inspect --format '{{.State.Health.Status}}' "$(container "$1")") == healthy ]]; }
leads() { [[ $(role "$1" master) == "$1" ]]; }
starts() { at "$origin" cat /shared/starts; }
started() { [[ $(starts | wc -l) -ge $1 ]]; }
# Whether just this many of the job's tasks have a site, and all of them run. An offer that a fault leaves
# unanswered holds its task until the healing.
placed() {
    local tasks
    tasks=$(at "$origin" gridlb show "$job" --json | tr -d ' \n' | grep -o '"state":"[a-z]*","site":"') || return
    [[ $(wc -l <<< "$tasks") -eq $1 && $(grep -c running <<< "$tasks") -eq $1 ]]
}
has_succeeded() { at "$origin" gridlb jobs | grep -E "^$1 .* succeeded "; }

finish() {
    local code=$?
    ((code == 0)) || compose logs --no-color --tail 40 >&2 || true
    compose down --volumes --remove-orphans
    exit $code
}

say "Starting five sites"
compose down --volumes --remove-orphans 2> /dev/null
trap finish EXIT
compose up --build --detach
for site in "${sites[@]}"; do wait_until "$site is healthy" healthy "$site"; done
wait_until "all agree on a master" agree "${sites[@]}"
at oslo gridlb status
[[ -z ${GRIDLB_SAVE_BINARY-} ]] || docker cp "$(container oslo):/bin/gridlb" "$GRIDLB_SAVE_BINARY"

say "The dashboard of lima answers on this machine, to the token in its link"
link=$(at lima gridlb dashboard --read-only)
fetch() {
    curl --silent --show-error --fail --noproxy '*' --cacert <(at lima gridlb api --certificate) \
        "https://$(docker port "$(container lima)" 7412)$1" "${@:2}"
}
[[ $link == https://127.0.0.1:$GRIDLB_DASHBOARD_PORT/#token=* ]] || fail "the link does not lead to the published port"
[[ $(fetch /) == *'<title>gridlb</title>'* ]] || fail "there is no page"
[[ $(fetch /api/v1/activity --oauth2-bearer "${link#*=}") == *'"site":"kyoto"'* ]] || fail "the link does not sign in"

say "A job from another site is confined"
at lima sh -c 'echo open to all > /tmp/bait && chmod 666 /tmp/bait'
# Only the sandbox keeps a guest from the bait: its account would let it in.
# shellcheck disable=SC2016
seen=$(at oslo gridlb run --site lima -- sh -c '
    echo "runs as $(id -un)"
    for file in /tmp/bait /state/key /invitation/token; do head -c 1 $file > /dev/null 2>&1 && echo "reads $file"; done
    gridlb --dir /state status > /dev/null 2>&1 && echo "controls the site"
    true')
at lima ls /state/key /invitation/token > /dev/null
echo "$seen"
[[ $seen == "runs as nobody" ]] || fail "the guest is not confined"

wait_until "all agree on a master" agree "${sites[@]}"
master=$(cut -d'"' -f4 <<< "$agreed")
backup=$(cut -d'"' -f8 <<< "$agreed")
origin=$(all_but "$master" "$backup" | tail -n 1)

say "Submitting $tasks tasks at $origin, with one retry each"
at "$origin" sh -c 'umask 0 && : > /shared/starts'
# Tasks wait for /shared/go, so that the faults are sure to find every core busy.
# shellcheck disable=SC2016
job=$(at "$origin" gridlb submit --array "1-$tasks" --retries 1 -- sh -c '
    echo $GRIDLB_TASK_ID $GRIDLB_SITE >> /shared/starts
    until [ -e /shared/go ]; do sleep 0.2; done
    echo $GRIDLB_TASK_ID $GRIDLB_SITE')
wait_until "all ten cores are busy" started 10
wait_until "every offer is answered" placed 10
doomed=$(starts | grep " $master$")
at "$origin" gridlb status

say "Killing the container of the master, $master, and the two tasks in it"
docker kill "$(container "$master")" > /dev/null
mapfile -t rest < <(all_but "$master")
wait_until "the rest agree on a new master" agree "${rest[@]}"
at "$origin" gridlb status

say "Cutting $backup off the network"
docker network disconnect "$network" "$(container "$backup")"
mapfile -t rest < <(all_but "$master" "$backup")
wait_until "the rest agree on a master" agree "${rest[@]}"
wait_until "$backup carries on alone" leads "$backup"
at "$origin" touch /shared/go
wait_until "every task has started" started $tasks
at "$origin" gridlb status
at "$origin" gridlb jobs

say "Healing the network, and starting $master again"
docker network connect --alias "$backup" "$network" "$(container "$backup")"
docker start "$(container "$master")" > /dev/null
wait_until "all agree on one master" agree "${sites[@]}"
wait_until "the job has succeeded" has_succeeded "$job"
at "$origin" gridlb status
at "$origin" gridlb jobs

say "Checking what the tasks printed"
printed=$(at "$origin" gridlb logs "$job")
[[ $(cut -d' ' -f1 <<< "$printed") == "$(seq $tasks)" ]] || fail "not every task printed once: $printed"
diff <(starts | sort) <(sort <<< "$printed"$'\n'"$doomed") || fail "a task started more often than it should"
cut -d' ' -f2 <<< "$printed" | sort | uniq -c
echo "All $tasks tasks finished once. Only the two that died with $master were started again."

say "Stopping every site, and starting it in a new container"
compose stop
for site in "${sites[@]}"; do
    code=$(docker inspect --format '{{.State.ExitCode}}' "$(container "$site")")
    ((code == 0)) || fail "$site stopped with exit code $code"
done
compose up --force-recreate --detach
wait_until "all agree on a master" agree "${sites[@]}"
[[ $(at "$origin" gridlb logs "$job") == "$printed" ]] || fail "the job's output did not survive"
at "$origin" timeout 120 gridlb run --site "$master" -- true || fail "$master takes no jobs"
echo "The grid is back, with its jobs."

say "Passed. Taking it all down"

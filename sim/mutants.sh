#!/usr/bin/env bash
# Shows that the simulator can fail: breaks one rule at a time in a copy of the tree, and demands
# that some seed catches it.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
tar -C "$root" --exclude=./target --exclude=./.git -cf - . | tar -C "$copy" -xf -
cd "$copy"
# A mutant must never end up in the real build directory.
export CARGO_TARGET_DIR="$copy/target"

fail() {
    echo "mutants: $*" >&2
    exit 1
}

# Succeeds if every seed passes.
simulate() {
    cargo test --quiet -p gridlb-sim --test sim --no-run || fail "$1 does not compile"
    cargo test --quiet -p gridlb-sim --test sim swarm::seeds >log 2>&1
}

# mutant NAME FILE OLD NEW
mutant() {
    local original
    original=$(<"$2")
    [[ $(grep -cF -- "$3" "$2") == 1 ]] || fail "the patch for '$1' no longer applies to $2"
    printf '%s\n' "${original/"$3"/"$4"}" >"$2"
    if simulate "$1"; then
        fail "NOT CAUGHT: $1"
    fi
    echo "$1"
    grep -m1 -o 'seed [0-9]* failed: .\{0,120\}' log | sed 's/^/  caught: /' || fail "no seed is named: $(tail log)"
    printf '%s\n' "$original" >"$2"
}

simulate "the tree" || fail "the simulator fails without any mutant: $(tail log)"

mutant "the origin takes an unanswered offer back on reconnect" scheduler/src/handoff/origin.rs \
    'offers.into_iter().for_each(|offer| self.repeat_offer(site, offer));' \
    'offers.into_iter().for_each(|offer| self.on_answer(site, offer, Answer::Took { below: offer }));'

mutant "a handoff message does not wait for its write" scheduler/src/outbox.rs \
    'self.once_durable(Effect::Send(to, Message::Handoff(handoff)));' \
    'self.at_once(Effect::Send(to, Message::Handoff(handoff)));'

mutant "a start does not wait for its claim" scheduler/src/runs/room.rs \
    'self.out.once_durable(Effect::Start(' \
    'self.out.at_once(Effect::Start('

mutant "terms are compared by epoch alone" common/src/term.rs \
    '(self.followed, self.term) > (other.followed, other.term)' \
    '(self.followed, self.term.epoch) > (other.followed, other.term.epoch)'

mutant "an attempt's files take their place as soon as they arrive" scheduler/src/jobs/ledger.rs \
    'out.once_durable(Effect::Land(land));' \
    'out.at_once(Effect::Land(land));'

mutant "a task fails while an earlier attempt may still succeed" scheduler/src/jobs/fate.rs \
    'let may_be_outdone = !task.stale.is_empty() || self.will_retry(number, task, ending);' \
    'let may_be_outdone = self.will_retry(number, task, ending);'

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

mutant "the origin takes an unanswered offer back on reconnect" scheduler/src/handoff/origin_offers.rs \
    'self.repeat_offer(site, offer);' \
    'self.on_answer(site, offer, OfferAnswer::Took { below: offer });'

mutant "a handoff message does not wait for its write" scheduler/src/handoff/mod.rs \
    'out.emit(Effect::Send(to, Message::Handoff(message)), when);' \
    'out.emit(Effect::Send(to, Message::Handoff(message)), When::Now);'

mutant "a start does not wait for its claim" scheduler/src/runs/start.rs \
    'When::Durable' \
    'When::Now'

mutant "terms are compared by epoch alone" common/src/term.rs \
    '(self.followed, self.term) > (other.followed, other.term)' \
    '(self.followed, self.term.epoch) > (other.followed, other.term.epoch)'

mutant "an attempt's files take their place as soon as they arrive" scheduler/src/jobs/job_table.rs \
    'out.emit(Effect::Land(land), When::Durable);' \
    'out.emit(Effect::Land(land), When::Now);'

# Only about one seed in ten thousand reaches this case.
GRIDLB_SEEDS=8000..8100 mutant "a task fails while an earlier attempt may still succeed" scheduler/src/handoff/origin_outcomes.rs \
    'let may_be_outdone = !task.abandoned.is_empty() || self.will_retry(number, task, ending);' \
    'let may_be_outdone = self.will_retry(number, task, ending);'

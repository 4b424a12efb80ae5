#!/bin/sh
# Compiles a static gridlb, which needs no library of the machine that it runs on, and prints its path.
set -eu
cd "$(dirname "$0")/.."
# With a target named, the flag spares macros and build scripts, which cannot be static.
target=$(rustc --print host-tuple)
RUSTFLAGS='-C target-feature=+crt-static' cargo build --release --locked --package gridlb --target "$target"
realpath "${CARGO_TARGET_DIR:-target}/$target/release/gridlb"

#!/bin/bash
# Makes a stand-in for the Dockerfile's Rust image, for a Debian machine that can pull none.
# It holds this machine's Rust and all that the build would download. Needs root and mmdebstrap.
#
#   tests/compose/offline-builder.sh gridlb-builder
#   GRIDLB_BUILDER=gridlb-builder docker compose up
set -euo pipefail
cd "$(dirname "$0")/../.."

image=${1:?give the name of the image to make}
root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"

# shellcheck source=/dev/null
release=$(. /etc/os-release && echo "$VERSION_CODENAME")
mmdebstrap --quiet --variant=apt --include=gcc,libc6-dev,busybox-static "$release" "$root"
# With no sources, apt asks nobody and finds busybox installed.
rm -f "$root"/etc/apt/sources.list "$root"/etc/apt/sources.list.d/*

rust=$(rustc --print sysroot)
mkdir "$root/rust" "$root/.cargo"
tar -C "$rust" -c bin/cargo bin/rustc lib | tar -C "$root/rust" -x
cargo vendor --locked --quiet "$root/vendor"
cat > "$root/.cargo/config.toml" <<'END'
source.crates-io.replace-with = "vendored"
source.vendored.directory = "/vendor"
END

tar -C "$root" -c . | \
    docker import --change 'ENV PATH=/rust/bin:/usr/sbin:/usr/bin' --change 'LABEL gridlb=builder' - "$image"

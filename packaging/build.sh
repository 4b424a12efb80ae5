#!/bin/bash
# Makes the release tarball and, where dpkg-deb is installed, the Debian package, in target/dist.
#
#   packaging/build.sh [BINARY]     BINARY is what compile.sh has made already
set -euo pipefail
binary=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."
umask 022
[[ -n $binary ]] || binary=$(packaging/compile.sh)
version=$("$binary" --version | cut -d' ' -f2)
dist=target/dist
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
rm -rf $dist && mkdir -p $dist

# emit FILE COMMAND...: saves the command's output.
emit() { mkdir -p "$(dirname "$1")" && "${@:2}" > "$1"; }

# The licences of what is linked in, which ask to go with any copy of it.
notices() {
    echo "gridlb is linked with Rust's standard library (MIT or Apache-2.0), SQLite (public domain), the GNU C"
    echo "Library (LGPL-2.1-or-later; gridlb's source lets you link another) and these crates."
    cargo tree --locked --package gridlb --edges normal,no-proc-macro --prefix none --format '{p} {l}' |
        sed '/^gridlb/d; s/ (\*)$//' | sort -u | while read -r name release licence; do
        printf '\n======== %s %s: %s\n\n' "$name" "$release" "$licence"
        find "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$name-${release#v}" -maxdepth 1 -type f \
            \( -iname 'licen[cs]e*' -o -iname 'notice*' -o -iname 'copying*' \) -exec cat {} +
    done
}

# The tarball is laid out as a prefix, such as ~/.local.
name=gridlb-$version-$(uname -m)-linux
prefix=$stage/$name
doc=share/doc/gridlb
install -D --strip "$binary" "$prefix/bin/gridlb"
"$binary" generate man "$prefix/share/man/man1"
emit "$prefix/share/bash-completion/completions/gridlb" "$binary" generate completions bash
emit "$prefix/share/zsh/site-functions/_gridlb" "$binary" generate completions zsh
emit "$prefix/share/fish/vendor_completions.d/gridlb.fish" "$binary" generate completions fish
emit "$prefix/$doc/THIRD-PARTY" notices
tar -c --mode=u+w,go=rX --exclude-vcs-ignores --exclude=.gitignore README.md CHANGELOG.md CONTRIBUTING.md LICENSE-* docs examples \
    packaging/{system.service,user.service,gridlb.toml,environment} | tar -x --no-same-owner -C "$prefix/$doc"
tar -C "$stage" --owner=0 --group=0 --sort=name -czf "$dist/$name.tar.gz" "$name"

if command -v dpkg-deb > /dev/null; then
    root=$stage/root
    mkdir "$root" && mv "$prefix" "$root/usr"
    gzip -9n "$root"/usr/share/man/man1/*
    mv "$root"/usr/share/zsh/{site-functions,vendor-completions}
    printf 'gridlb (%s) stable; urgency=medium\n\n  * See CHANGELOG.md.\n\n -- %s  %s\n' "$version" \
        "$(sed -n 's/^Maintainer: //p' packaging/debian/control)" "$(date -R -r CHANGELOG.md)" |
        gzip -9n > "$root/usr/$doc/changelog.gz"
    rm -r "$root/usr/$doc"/{LICENSE-*,packaging}
    cat packaging/debian/copyright LICENSE-MIT > "$root/usr/$doc/copyright"
    install -Dm644 packaging/system.service "$root/lib/systemd/system/gridlb.service"
    install -Dm644 packaging/user.service "$root/usr/lib/systemd/user/gridlb.service"
    install -Dm644 packaging/gridlb.toml "$root/etc/gridlb/gridlb.toml"
    install -Dm600 packaging/environment "$root/etc/gridlb/environment"
    install -Dm644 packaging/apparmor-profile "$root/usr/share/gridlb/apparmor-profile"
    install -Dm644 packaging/debian/lintian-overrides "$root/usr/share/lintian/overrides/gridlb"
    size=$(du -sk "$root" | cut -f1)
    install -Dt "$root/DEBIAN" packaging/debian/{postinst,prerm,postrm}
    (cd "$root" && find etc -type f -printf '/%p\n' | sort > DEBIAN/conffiles)
    (cd "$root" && find lib usr -type f -exec md5sum {} + > DEBIAN/md5sums)
    sed "s/@VERSION@/$version/; s/@ARCHITECTURE@/$(dpkg --print-architecture)/; s/@SIZE@/$size/" \
        packaging/debian/control > "$root/DEBIAN/control"
    # Older releases of dpkg cannot read zstd.
    dpkg-deb --root-owner-group -Zxz --build "$root" $dist > /dev/null
fi
(cd $dist && sha256sum -- * > "$stage/sums" && mv "$stage/sums" SHA256SUMS)
ls -d $dist/*

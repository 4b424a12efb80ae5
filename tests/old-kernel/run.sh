#!/bin/bash
# Boots Debian's own kernel under qemu, and runs a test binary there as root. On Debian 12 that is Linux 6.1.
#
#   tests/old-kernel/run.sh BINARY [ARGUMENT...]
#
# The virtual machine has no network. It reads this machine's /usr and /etc, and keeps all else in its memory.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
# shellcheck source=tests/common.sh
. "$here/../common.sh"
kernel=$here/../../target/tools/kernel
modules=(virtio_ring virtio virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci netfs fscache 9pnet 9pnet_virtio 9p tun veth)

# The package is only unpacked, since to install it would change how this machine boots.
unpack_kernel() {
    rm -rf "$kernel"
    mkdir -p "$kernel"
    (
        cd "$kernel"
        apt-get download -qq "$(apt-cache depends linux-image-amd64 | awk '/Depends/ { print $2; exit }')"
        dpkg-deb --extract ./*.deb unpacked
        # Some releases build a few of the modules in, and some compress them.
        for module in "${modules[@]}"; do find unpacked -name "$module.ko*" -exec mv {} . ';'; done
        find . -maxdepth 1 -name '*.ko.xz' -exec unxz {} +
        mv unpacked/boot/vmlinuz-* vmlinuz
        rm -r unpacked ./*.deb
    )
}

[[ -f $kernel/vmlinuz ]] || unpack_kernel
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/initrd"
install -m 755 "$here/init.sh" "$work/initrd/init"
install -m 755 "$(command -v busybox)" "$work/initrd/busybox"
install -m 755 "$1" "$work/initrd/test"
cp "$kernel"/*.ko "$work/initrd"
echo "${modules[@]}" > "$work/initrd/modules"
printf '%q ' /test "${@:2}" > "$work/initrd/command"
(cd "$work/initrd" && find . | busybox cpio -o -H newc > ../initrd.cpio 2> /dev/null)

share() { echo "local,path=/$1,mount_tag=$1,security_model=none,readonly=on,multidevs=remap"; }
timeout 1200 qemu-system-x86_64 -accel tcg -smp 2 -m 3G -nodefaults -display none -serial stdio -no-reboot \
    -kernel "$kernel/vmlinuz" -initrd "$work/initrd.cpio" -append 'console=ttyS0 loglevel=1 panic=-1 mitigations=off' \
    -virtfs "$(share usr)" -virtfs "$(share etc)" < /dev/null | tee "$work/console"
grep -q '^the tests ended with 0' "$work/console" || fail "the tests did not pass on the old kernel"

#!/busybox sh
# shellcheck shell=sh
# The first process of the virtual machine that run.sh boots. It sets up what a distribution would, and runs the tests.
set -e
/busybox mkdir /bin /new
/busybox --install -s /bin
PATH=/bin

for module in $(cat /modules); do [ ! -f "/$module.ko" ] || insmod "/$module.ko"; done

# A sandbox cannot leave the kernel's first root, so the tests get another.
mount -t tmpfs -o mode=755 root /new
cp /test /command /busybox /new
cd /new
mkdir -p usr etc proc sys dev run root var
mkdir -m 1777 tmp var/tmp
for dir in usr etc; do mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 $dir $dir; done
for dir in bin sbin lib lib64; do ln -s usr/$dir $dir; done
mount -t proc proc proc
mount -t sysfs sys sys
mount -t cgroup2 -o nsdelegate cgroup sys/fs/cgroup
mount -t devtmpfs dev dev
mkdir dev/shm dev/pts
mount -t tmpfs shm dev/shm
mount -t devpts pts dev/pts
ln -s /proc/self/fd dev/fd
ln -s /proc/self/fd/0 dev/stdin
ln -s /proc/self/fd/1 dev/stdout
ln -s /proc/self/fd/2 dev/stderr
chmod 666 dev/net/tun
ip link set lo up

export PATH=/usr/sbin:/usr/bin HOME=/root
exec /busybox switch_root /new /bin/bash -c '
    echo; uname -sr
    bash /command < /dev/null 2>&1 | cat
    echo "the tests ended with ${PIPESTATUS[0]}"
    /busybox poweroff -f'

#!/bin/sh
# Runs aarch64 Python under QEMU, on this checkout.
# Usage: arm.sh FOLDER PYTHON_ARGUMENTS...
set -eu
command -v qemu-aarch64 >/dev/null || { echo "qemu-aarch64 is not installed. See CONTRIBUTING.md." >&2; exit 1; }
folder=$(realpath -m "$1")
shift
platforms/install.sh "$folder" linux-aarch64 aarch64-manylinux_2_36 "lib/python$(cat .python-version)/site-packages"

# QEMU looks for each absolute path under this root first. It holds the C library, and the files from which torch and
# LLVM learn the processor, which would otherwise be the host's. They describe a Neoverse N1, as in AWS's Graviton 2.
root=$folder/root
mkdir -p "$root/proc" "$root/sys/devices/system/cpu"
ln -sfn "${ARM_LIBC:-/usr/aarch64-linux-gnu/lib}" "$root/lib"
last=$(($(nproc --all) - 1))
for list in online possible present; do echo "0-$last" >"$root/sys/devices/system/cpu/$list"; done
for core in $(seq 0 "$last"); do
    registers=$root/sys/devices/system/cpu/cpu$core/regs/identification
    mkdir -p "$registers"
    echo 0x00000000414fd0c1 >"$registers/midr_el1"
    printf '%s\t: %s\n' processor "$core" \
        Features "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp" \
        "CPU implementer" 0x41 "CPU architecture" 8 "CPU variant" 0x4 "CPU part" 0xd0c "CPU revision" 1
    echo
done >"$root/proc/cpuinfo"

PYTHONPATH=$PWD exec qemu-aarch64 -cpu neoverse-n1 -L "$root" "$folder/python/bin/python" "$@"

#!/usr/bin/env bash
# Runs Windows Python under Wine, on this checkout.
# Usage: windows.sh FOLDER PYTHON_ARGUMENTS...
set -euo pipefail
command -v wine >/dev/null || { echo "wine is not installed. See CONTRIBUTING.md." >&2; exit 1; }
folder=$(realpath -m "$1")
shift
platforms/install.sh "$folder" win-64 x86_64-pc-windows-msvc Lib/site-packages

export WINEPREFIX="$folder/wine" WINEDEBUG=-all
# Microsoft's runtime, which comes with Python, takes the place of Wine's partial one.
export WINEDLLOVERRIDES="ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b"
WINEDLLOVERRIDES+=";wbemprox="                    # Wine 8 aborts on the WMI queries of Python's platform module.
WINEDLLOVERRIDES+=";mscoree,mshtml,winedbg.exe=" # These would open dialogs.
export KMP_AFFINITY=disabled # OpenMP would ask for the processor's topology, which Wine cannot give.
export OPENBLAS_CORETYPE=Nehalem OPENBLAS_NUM_THREADS=1 # NumPy's own AVX2 matrix product crashes under Wine 8.
[ -d "$WINEPREFIX" ] || wine winecfg -v win10
# Wine 8 lacks the library from which Rust's modules, such as pydantic's, draw random bytes. This forwards its one call.
library=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
if [ ! -e "$library" ]; then
    printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$folder/forwarder.def"
    ld -m i386pep --dll --entry 0 --output "$library" "$folder/forwarder.def"
fi
WINEPATH=$(winepath --windows "$folder/python/Library/bin")
PYTHONPATH=$(winepath --windows .)
export WINEPATH PYTHONPATH
# Python cannot start under Wine if one of its streams is a file, so each is a pipe.
true | wine "$folder/python/python.exe" "$@" 2>&1 | cat

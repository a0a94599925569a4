#!/bin/sh
# Installs another platform's Python from conda-forge, with that platform's wheels of the package's dependencies.
# Usage: install.sh FOLDER CONDA_PLATFORM WHEEL_PLATFORM SITE_PACKAGES
set -eu
folder=$1 conda_platform=$2 wheel_platform=$3 site_packages=$4
version=$(cat .python-version)
wanted=$(cat .python-version pyproject.toml constraints.txt "$0" | cksum)
[ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ] || exit 0

command -v micromamba >/dev/null || { echo "micromamba is not installed. See CONTRIBUTING.md." >&2; exit 1; }
[ -d "$folder/python/$site_packages" ] ||
    micromamba create --yes --quiet --prefix "$folder/python" --platform "$conda_platform" \
        --channel conda-forge "python=$version"
# pip would judge each dependency's platform markers by this machine. uv judges them by the target.
python3 -m venv "$folder/uv"
"$folder/uv/bin/pip" install --quiet uv
"$folder/uv/bin/uv" pip install --quiet --no-cache --system-certs --python "$folder/uv/bin/python" \
    --python-version "$version" --python-platform "$wheel_platform" --only-binary :all: \
    --target "$folder/python/$site_packages" --constraints constraints.txt \
    --requirements pyproject.toml pytest hypothesis
echo "$wanted" >"$folder/installed"

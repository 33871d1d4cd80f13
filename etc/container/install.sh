#!/bin/sh
# Usage: install.sh SOURCE LAYER, as root in a copy of a Nova image that will be thrown away.
# Installs the checkout at SOURCE, and gathers under LAYER all that the final image must gain.
# OWN_PYTHON is the version of Python to download if Nova's is too old.
set -eu
umask 022
source=$1 layer=$2 ours=/opt/scheduler-worker work=$(mktemp -d)

fail() { echo "install.sh: $1" >&2; exit 1; }
keep() { cp --archive --parents "$@" "$layer"; }
# A builder may round the times of files, and Python would then take ordinary bytecode for stale.
# As with pip, a library's file that does not compile is no reason to stop.
compile() {
    $ours/bin/python -m compileall -qf -j 0 --invalidation-mode checked-hash -x "$@" || true
}

[ ! -e $ours ] || fail "this image has scheduler-worker already: start from Nova's own"
found=$(command -v nova-scheduler) || fail "this image has no nova-scheduler on its PATH"
nova_python=$(PATH=${found%/*}:$PATH command -v python3) || fail "this image has no python3"
mkdir -p "$layer"
cd /  # From elsewhere, some releases of cp fail to copy absolute paths with --parents.

# uv can fetch a Python, and needs no venv module. An image made of RPMs may have no pip for it.
pip_python=$nova_python
if ! "$pip_python" -m pip --version >/dev/null 2>&1; then
    "$nova_python" -m venv "$work/pip"
    pip_python=$work/pip/bin/python
fi
"$pip_python" -m pip install --quiet --disable-pip-version-check --target "$work" 'uv>=0.11,<1'
uv=$work/bin/uv
export UV_NO_CACHE=true UV_SYSTEM_CERTS=true UV_PYTHON_INSTALL_DIR=$ours/python
[ -z "${PIP_INDEX_URL:-}" ] || export UV_DEFAULT_INDEX="$PIP_INDEX_URL"

if "$nova_python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    "$uv" venv --python "$nova_python" $ours
else
    "$uv" python install --no-bin "$OWN_PYTHON"
    "$uv" venv --managed-python --python "$OWN_PYTHON" --allow-existing $ours
fi
"$uv" pip install --quiet --python $ours/bin/python "${source}[openstack,mysql]"

# For [nova_plugins] python. Through a link, Nova's interpreter would not find its environment.
printf '#!/bin/sh\nexec %s "$@"\n' "$nova_python" >$ours/bin/nova-python
chmod +x $ours/bin/nova-python

# The image's user cannot write bytecode, and some images delete even the standard library's.
library=$($ours/bin/python -c 'import os; print(os.path.realpath(os.path.dirname(os.__file__)))')
compile '/tests/' $ours/lib
compile '/(tests?|site-packages)/' "$library"
find "$library" -name '*.pyc' -newer $ours/pyvenv.cfg -exec cp -a --parents -t "$layer" {} +
keep $ours

# kolla and Helm look for the command on PATH, and nova-operator in /usr/bin.
IFS=:
for folder in $PATH /usr/bin; do
    if [ -e "$folder/nova-scheduler" ] && [ ! -e "$folder/scheduler-nova" ]; then
        folder=$(cd -P "$folder" && pwd)
        mv "$folder/nova-scheduler" "$folder/nova-scheduler.orig"
        ln -s $ours/bin/scheduler-nova "$folder/nova-scheduler"
        ln -s $ours/bin/scheduler-nova $ours/bin/scheduler-manage "$folder"
        keep "$folder"/nova-scheduler* "$folder/scheduler-nova" "$folder/scheduler-manage"
    fi
done

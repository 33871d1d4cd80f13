# Sourced by the tools: goes to the top of the checkout and makes .venv there if need be.
# PYTHON names the interpreter to make it with.

cd "$(dirname "$0")/.."

if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "$0: needs Python 3.11 or later; set PYTHON to one" >&2
        exit 1
    fi
    "$python" -m venv --clear .venv
fi

pip_install() {
    .venv/bin/python -m pip install --quiet --disable-pip-version-check "$@"
}

install_tox() {
    [ -x .venv/bin/tox ] || pip_install 'tox>=4.21'
}

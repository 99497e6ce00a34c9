#!/bin/sh
# Set up an environment in .venv, once, and run the demo, a report or the tests in it. Later runs need no network.
# PYTHON chooses the interpreter and VENV the folder.
set -eu
root=$(cd "$(dirname "$0")" && pwd)
venv=${VENV:-$root/.venv}

case ${1:-} in
demo | report) kind=plain extras="" ;;
test) kind=test extras="[test,image]" ;;
*) echo "usage: $0 demo|report|test [arguments]" >&2 && exit 2 ;;
esac
task=$1
shift

if ! cmp -s "$root/pyproject.toml" "$venv/installed-$kind" && ! cmp -s "$root/pyproject.toml" "$venv/installed-test"; then
    echo "Installing into $venv; this takes a few minutes, once."
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/pip" install --quiet --editable "$root$extras"
    cp "$root/pyproject.toml" "$venv/installed-$kind"
fi

[ "$task" = test ] || exec "$venv/bin/python" -m svgenes "$task" "$@"
cd "$root"
exec "$venv/bin/python" -m pytest --numprocesses auto --maxprocesses 4 "$@"

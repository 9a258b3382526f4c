#!/bin/sh
# Runs a program, or gives the arguments to Node if they name none.
case $1 in
    -*) exec node "$@" ;;
esac
command -v "$1" >/dev/null || exec node "$@"
exec "$@"

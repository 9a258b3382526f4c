#!/usr/bin/env sh
# Asks of its host what the public image's entrypoint does: root at first, a change of user,
# /dev/fd, and a temporary server that has no TCP port.
set -eu
[ "$1" = postgres ] || exec "$@"

if [ "$(id -u)" = 0 ]; then
    mkdir -p "$PGDATA" /var/run/postgresql
    chown postgres "$PGDATA" /var/run/postgresql
    exec su -c 'exec "$0" "$@"' -- postgres "$0" "$@"
fi

if [ ! -s "$PGDATA/PG_VERSION" ]; then
    : "${POSTGRES_PASSWORD:?a new database needs a password}"
    initdb --username=postgres --pwfile=<(echo "$POSTGRES_PASSWORD") ${POSTGRES_INITDB_ARGS:-}
    echo "listen_addresses = '*'" >>"$PGDATA/postgresql.conf"
    echo 'host all all all scram-sha-256' >>"$PGDATA/pg_hba.conf"

    options=$(shift; echo "$*")
    pg_ctl start --timeout=600 --options="$options -c listen_addresses="
    for file in /docker-entrypoint-initdb.d/*; do
        case $file in
            *.sh) . "$file" ;;
            *.sql) PGHOST='' psql --username=postgres --set=ON_ERROR_STOP=1 --file="$file" ;;
        esac
    done
    pg_ctl stop --timeout=600
fi
exec "$@"

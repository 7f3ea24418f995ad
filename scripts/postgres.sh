#!/usr/bin/env bash
# Run a command beside a throwaway PostgreSQL on 127.0.0.1, whose URL is in JAXTRAIN_TEST_POSTGRES.
set -euo pipefail

initdb=$(command -v initdb || ls /usr/lib/postgresql/*/bin/initdb 2>/dev/null | tail -1) || true
if [ -z "$initdb" ]; then
  echo "PostgreSQL's server is not installed. On Debian: apt-get install postgresql" >&2
  exit 1
fi
bin=$(dirname "$initdb")
folder=$(mktemp -d)
password=$(od -An -N12 -tx1 /dev/urandom | tr -d ' \n')
echo "$password" >"$folder/password"
port=$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')

# The server refuses to run as root.
as_owner() { (cd "$folder" && if [ "$(id -u)" = 0 ]; then runuser -u postgres -- "$@"; else "$@"; fi); }
if [ "$(id -u)" = 0 ]; then
  chown -R postgres "$folder"
fi
trap 'as_owner "$bin/pg_ctl" --pgdata data --silent --mode immediate stop || true; rm -rf "$folder"' EXIT
as_owner "$bin/initdb" --pgdata data --username jaxtrain --pwfile password --auth scram-sha-256 \
  --encoding UTF8 --no-locale --no-sync >/dev/null
as_owner "$bin/pg_ctl" --pgdata data --silent --log log --wait \
  --options "-h 127.0.0.1 -p $port -k $folder" start

JAXTRAIN_TEST_POSTGRES="postgresql://jaxtrain:$password@127.0.0.1:$port/postgres" "$@"

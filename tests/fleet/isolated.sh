#!/usr/bin/env bash
# usage: isolated.sh COMMAND...
# Runs a command with no network but loopback, and with an empty /dev/shm of its own. Mooncake and
# the rendezvous of two nodes listen on every interface, whatever they are told.
set -euo pipefail

export HF_HUB_OFFLINE=1
isolated=(unshare --map-root-user --net --mount
    sh -c 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && exec "$@"' sh)
if "${isolated[@]}" true; then
    exec "${isolated[@]}" "$@"
fi
echo "This machine allows no such namespace, so the fleet's tests will skip" >&2
exec "$@"

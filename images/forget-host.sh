#!/bin/sh
# Runs inside an image that mmdebstrap made, which still holds the host's mirror, apt settings,
# name and resolver.
set -eu

rm -f /etc/apt/apt.conf.d/00host /etc/apt/sources.list.d/*
: >/etc/hostname
: >/etc/resolv.conf

# Debian's public sources, which apt ships as an example, take the mirror's place.
sed -n 's/^\(deb .* main\).*/\1/p' /usr/share/doc/apt/examples/sources.list >/etc/apt/sources.list
echo 'Acquire::Languages "none";' >/etc/apt/apt.conf.d/no-languages

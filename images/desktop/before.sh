#!/bin/sh
# Runs inside the desktop image, as root, before its packages are installed.
set -eu

# The packages would bring in Mesa with LLVM, systemd and thousands of icons. Nothing here uses
# those, so an empty package stands in. Each can still be installed by name.
folder=$(mktemp -d)
mkdir -m 755 "$folder/DEBIAN"
cat >"$folder/DEBIAN/control" <<'END'
Package: geode-sandbox-stand-ins
Version: 1
Architecture: all
Maintainer: geode-sandbox
Provides: libglx-mesa0, gsettings-backend, dconf-gsettings-backend, adwaita-icon-theme, mime-support
Description: stands in for what a desktop in a container does not use
END
chmod 755 "$folder"
dpkg-deb --build "$folder" "$folder.deb"
dpkg --install "$folder.deb"
rm -r "$folder" "$folder.deb"

# An image is kept only once it is whole, so there is nothing to gain by syncing each file.
echo force-unsafe-io >/etc/dpkg/dpkg.cfg.d/unsafe-io

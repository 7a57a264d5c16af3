#!/bin/sh
# Runs inside the desktop image, as root, once its packages are installed.
set -eu

rm /etc/dpkg/dpkg.cfg.d/unsafe-io

# A layer keeps only whole seconds, and a font folder with another time is scanned again.
find /usr/share/fonts /usr/local/share/fonts -type d -exec touch -d @1700000000 {} +
fc-cache --force

program() {
    cat >"/usr/local/bin/$1"
    chmod 755 "/usr/local/bin/$1"
}

# The display is an abstract socket and a file in /dev/shm, so a stop leaves nothing stale behind.
program start-desktop <<'END'
#!/bin/sh
# Starts the display and its window manager, unless they are running.
set -eu
export DISPLAY=:0
mkdir -p /dev/shm/desktop
exec 9>/dev/shm/desktop/starting
flock 9
grep -q ' @/tmp/.X11-unix/X0$' /proc/net/unix && exit
setsid --fork Xvfb :0 -screen 0 "${GEODE_SANDBOX_SCREEN}x24" -dpi 96 -fbdir /dev/shm/desktop \
    -nolisten tcp -nolisten unix -noreset -s 0 -extension GLX -displayfd 3 \
    3>&1 9>&- </dev/null >/dev/shm/desktop/log 2>&1 | read -r _ || {
    tail -n 5 /dev/shm/desktop/log >&2
    exit 1
}
setsid --fork jwm 9>&- </dev/null >/dev/null 2>&1
END

program browser <<'END'
#!/bin/sh
start-desktop
profile=$HOME/.mozilla/profile
if [ ! -d "$profile" ]; then
    mkdir -p "$profile"
    # Firefox reads no variable for certificates, and this is its way to trust the session's own.
    trust=$(echo /usr/lib/*/pkcs11/p11-kit-trust.so)
    printf 'library=%s\nname=session\nparameters=paths=%s\nNSS=trustOrder=100\n\n' \
        "$trust" "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" >"$profile/pkcs11.txt"
fi
# All that it keeps is then in one folder.
export XDG_CACHE_HOME="$HOME/.mozilla" XDG_CONFIG_HOME="$HOME/.mozilla" MOZ_CRASHREPORTER_DISABLE=1
exec firefox-esr --profile "$profile" "$@"
END

program text-editor <<'END'
#!/bin/sh
start-desktop
exec l3afpad "$@"
END

cat >/etc/jwm/system.jwmrc <<'END'
<?xml version="1.0"?>
<JWM>
  <Tray x="0" y="-1" height="32" autohide="off">
    <TrayButton label="Browser">exec:browser</TrayButton>
    <TrayButton label="Terminal">exec:lxterminal</TrayButton>
    <TrayButton label="Editor">exec:text-editor</TrayButton>
    <Spacer width="16"/>
    <TaskList maxwidth="240"/>
  </Tray>
  <Group><Class>firefox-esr</Class><Name>Navigator</Name><Option>maximized</Option></Group>
  <Group><Option>centered</Option></Group>
  <WindowStyle>
    <Font>Sans-10:bold</Font>
    <Width>3</Width>
    <Height>24</Height>
    <Foreground>#ffffff</Foreground>
    <Background>#6b7280</Background>
    <Active><Foreground>#ffffff</Foreground><Background>#1d4ed8</Background></Active>
  </WindowStyle>
  <TrayStyle decorations="motif">
    <Font>Sans-11</Font>
    <Foreground>#ffffff</Foreground>
    <Background>#1f2937</Background>
  </TrayStyle>
  <PopupStyle enabled="false"/>
  <Desktops width="1" height="1"><Background type="solid">#3b5068</Background></Desktops>
  <FocusModel>click</FocusModel>
  <MoveMode>opaque</MoveMode>
  <ResizeMode>opaque</ResizeMode>
  <Key mask="A" key="Tab">nextstacked</Key>
  <Key mask="A" key="F4">close</Key>
  <Key mask="CA" key="t">exec:lxterminal</Key>
  <Mouse context="title" button="1">move</Mouse>
  <Mouse context="title" button="11">maximize</Mouse>
  <Mouse context="border" button="1">resize</Mouse>
  <Mouse context="close" button="-1">close</Mouse>
  <Mouse context="maximize" button="-1">maximize</Mouse>
  <Mouse context="minimize" button="-1">minimize</Mouse>
</JWM>
END

# Whatever blinks or slides makes the same screen look different, and delays each screenshot.
mkdir -p /etc/gtk-3.0
cat >/etc/gtk-3.0/settings.ini <<'END'
[Settings]
gtk-cursor-blink = false
gtk-enable-animations = false
gtk-recent-files-enabled = false
END

# Firefox opens no page of its own, and contacts no host that it was not sent to.
mkdir -p /etc/firefox/policies
cat >/etc/firefox/policies/policies.json <<'END'
{"policies": {
  "CaptivePortal": false,
  "DisableAppUpdate": true,
  "DisableFirefoxAccounts": true,
  "DisableFirefoxStudies": true,
  "DisableSystemAddonUpdate": true,
  "DisableTelemetry": true,
  "DisplayBookmarksToolbar": "never",
  "DNSOverHTTPS": {"Enabled": false},
  "DontCheckDefaultBrowser": true,
  "DownloadDirectory": "/workspace",
  "ExtensionUpdate": false,
  "Homepage": {"URL": "about:blank", "StartPage": "none"},
  "NetworkPrediction": false,
  "NewTabPage": false,
  "NoDefaultBookmarks": true,
  "OfferToSaveLogins": false,
  "OverrideFirstRunPage": "",
  "OverridePostUpdatePage": "",
  "SearchSuggestEnabled": false,
  "SkipTermsOfUse": true,
  "TranslateEnabled": false,
  "UserMessaging": {"ExtensionRecommendations": false, "FeatureRecommendations": false,
    "MoreFromMozilla": false, "SkipOnboarding": true, "UrlbarInterventions": false}
}}
END
sed 's/^\([^ ]*\) \(.*\)/pref("\1", \2);/' >/etc/firefox-esr/sandbox.js <<'END'
app.normandy.enabled false
browser.cache.disk.enable false
browser.newtab.preload false
browser.region.network.url ""
browser.safebrowsing.downloads.enabled false
browser.safebrowsing.provider.google4.updateURL ""
browser.safebrowsing.provider.google5.enabled false
browser.safebrowsing.provider.mozilla.updateURL ""
browser.safebrowsing.malware.enabled false
browser.safebrowsing.phishing.enabled false
browser.sessionstore.resume_from_crash false
browser.topsites.contile.enabled false
dom.ipc.processPrelaunch.enabled false
dom.push.connection.enabled false
extensions.getAddons.cache.enabled false
general.smoothScroll false
media.gmp-manager.updateEnabled false
network.connectivity-service.enabled false
network.proxy.failover_direct false
security.sandbox.warn_unprivileged_namespaces false
services.settings.server "data:,#remote-settings-dummy/v1"
toolkit.startup.max_resumed_crashes -1
ui.prefersReducedMotion 1
END

"""Programs that tell a test, from inside the desktop, what is on it and what it was sent."""

import shlex

_WAIT = """
import sys, time
from Xlib import display, error
x = display.Display()
def title():
    active = x.screen().root.get_full_property(x.get_atom("_NET_ACTIVE_WINDOW"), 0)
    window = x.create_resource_object("window", active.value[0])
    return window.get_full_property(x.get_atom("_NET_WM_NAME"), 0).value.decode()
while True:
    try:
        if sys.argv[1] in title():
            break
    except (error.XError, AttributeError):
        pass
    time.sleep(0.05)
"""

# A black window over the whole screen, with a white square from (2000, 1000) to (2100, 1100).
_LISTEN = """
from Xlib import X, display
x = display.Display()
screen = x.screen()
mask = X.ButtonPressMask | X.ButtonReleaseMask | X.KeyPressMask | X.KeyReleaseMask
size = screen.width_in_pixels, screen.height_in_pixels
window = screen.root.create_window(
    0, 0, *size, 0, 0, override_redirect=True, background_pixel=0, event_mask=mask)
window.create_window(2000, 1000, 100, 100, 0, 0, background_pixel=0xFFFFFF).map()
window.map()
window.set_input_focus(X.RevertToParent, X.CurrentTime)
x.sync()
log = open("/dev/shm/events", "a", buffering=1)
while event := x.next_event():
    if event.type in (X.ButtonPress, X.ButtonRelease):
        way = "down" if event.type == X.ButtonPress else "up"
        print(way, event.detail, event.root_x, event.root_y, event.state & 0xFF, file=log)
    elif event.type in (X.KeyPress, X.KeyRelease):
        way = "press" if event.type == X.KeyPress else "release"
        print(way, hex(x.keycode_to_keysym(event.detail, 0)), file=log)
"""

LISTEN = (
    f"start-desktop; python -c {shlex.quote(_LISTEN)} &\n"
    "until [ -e /dev/shm/events ]; do sleep 0.05; done"
)

# At a click it turns red, works for a while, and turns green.
_PAINT_TWICE = """
import time
from Xlib import X, display
x = display.Display()
window = x.screen().root.create_window(
    0, 0, 200, 200, 0, 0, override_redirect=True, event_mask=X.ButtonPressMask)
window.map()
x.sync()
open("/dev/shm/painter", "w")
while x.next_event().type != X.ButtonPress:
    pass
for colour, work in (0xFF0000, 0.15), (0x00FF00, 0):
    window.fill_rectangle(window.create_gc(foreground=colour), 0, 0, 200, 200)
    x.sync()
    end = time.process_time() + work
    while time.process_time() < end:
        pass
time.sleep(600)
"""

PAINT_TWICE = (
    f"python -c {shlex.quote(_PAINT_TWICE)} &\nuntil [ -e /dev/shm/painter ]; do sleep 0.05; done"
)


def until_active(title):
    """A command that ends once a window with this in its title has the keyboard."""
    return f"python -c {shlex.quote(_WAIT)} {shlex.quote(title)}"


async def events(session):
    """Those that `LISTEN` has had since this was last asked."""
    result = await session.call("bash", command="cat /dev/shm/events; : >/dev/shm/events")
    return result.output.splitlines()


async def act(session, action, **arguments):
    result = await session.call("computer", action=action, **arguments)
    assert result.status == "ok", result.output
    return result

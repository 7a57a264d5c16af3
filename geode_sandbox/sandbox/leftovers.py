"""Finding and removing what we have made in the engine. Every function blocks."""

import time
from collections.abc import Callable, Collection
from typing import Any

from docker.errors import APIError

from geode_sandbox.sandbox.container import OWNER_LABEL, SESSION_LABEL, Container
from geode_sandbox.sandbox.engine import Engine
from geode_sandbox.sandbox.recipe import BASE, IMAGE_LABEL, TOOLBOX
from geode_sandbox.sandbox.toolbox import TOOLBOX_LABEL, toolbox_name

_IN_USE_OR_GONE = (404, 409)


def housed_sessions(engine: Engine, owner: str) -> set[str]:
    containers = engine.api.containers(all=True, filters=_labelled(owner))
    return {each["Labels"][SESSION_LABEL] for each in containers}


def remove_containers(engine: Engine, owner: str, session: str) -> int:
    containers = engine.api.containers(all=True, filters=_labelled(owner, session))
    for each in containers:
        Container(engine, each["Id"]).remove()
    return len(containers)


def remove_copies(engine: Engine, owner: str, needed: Collection[str]) -> int:
    """The images made from this owner's containers that no session needs."""
    images = engine.api.images(filters=_labelled(owner))
    return sum(_try(engine.api.remove_image, i["Id"]) for i in images if i["Id"] not in needed)


def remove_old_images(engine: Engine, needed: Collection[str], days: float) -> int:
    """Those that other versions built. A recent one may belong to one that is still in use."""
    current = {BASE.tag, TOOLBOX.tag}
    names = {tag.partition(":")[0] for tag in current}
    old = [
        tag
        for image in engine.api.images(filters={"label": IMAGE_LABEL})
        if image["Id"] not in needed and image["Created"] < time.time() - days * 86400
        for tag in image["RepoTags"] or ()
        if tag.partition(":")[0] in names and tag not in current
    ]
    return sum(_try(engine.api.remove_image, tag) for tag in old)


def remove_unused_volumes(engine: Engine, owner: str) -> int:
    """Old toolboxes, and workspaces whose containers were removed by hand."""
    names = [
        volume["Name"]
        for label in (TOOLBOX_LABEL, f"{OWNER_LABEL}={owner}")
        for volume in engine.api.volumes({"label": label, "dangling": True})["Volumes"] or ()
    ]
    return sum(_try(engine.api.remove_volume, name) for name in names if name != toolbox_name())


def _labelled(owner: str, session: str | None = None) -> dict[str, Any]:
    return {"label": [f"{OWNER_LABEL}={owner}", SESSION_LABEL + (f"={session}" if session else "")]}


def _try(remove: Callable[[str], object], name: str) -> bool:
    try:
        remove(name)
    except APIError as error:
        if error.status_code not in _IN_USE_OR_GONE:
            raise
        return False
    return True

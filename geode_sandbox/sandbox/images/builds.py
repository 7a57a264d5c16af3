"""Images from somebody else's Dockerfile, cached by content. Every function blocks."""

import hashlib
import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from geode_sandbox.core.errors import GeodeError, UsageError
from geode_sandbox.core.progress import Report
from geode_sandbox.sandbox.docker.engine import Engine
from geode_sandbox.sandbox.docker.leftovers import BUILT_LABEL, mark_used
from geode_sandbox.sandbox.images.build_lock import build_lock
from geode_sandbox.sandbox.images.dockerfiles import (
    may_download,
    needs_buildkit,
    replace_bases,
    stand_in,
)
from geode_sandbox.sandbox.images.finding import Image, find_image, inspect_image
from geode_sandbox.sandbox.images.programs import ProgramFailed, run_program, stop_if_abandoned
from geode_sandbox.sandbox.images.recipe import BASE
from geode_sandbox.sandbox.packing import list_tree

OUR_BASE = "geode-sandbox/base"
"""A Dockerfile's name for our own base image, whose real tag changes with our version."""

_MAX_DOCKERFILE = 2**20
_NOT_UNDERSTOOD = re.compile("unknown (instruction|flag)|requires BuildKit|<<", re.I)


class BuildFailed(GeodeError):
    """An image could be neither found nor built."""


class Build(NamedTuple):
    context: Path
    dockerfile: Path
    arguments: tuple[tuple[str, str], ...] = ()
    target: str | None = None


class Obtained(NamedTuple):
    image: Image
    replaced: dict[str, str]
    """The images that the map put others in the place of."""


def obtain(
    engine: Engine,
    source: Build | str,
    image_map: Mapping[str, str],
    network: str | None,
    report: Report,
) -> Obtained:
    """`network` is the engine's network for a Dockerfile's RUN lines."""
    replaced: dict[str, str] = {}
    found: list[Image] = []

    def choose(name: str) -> str:
        if local := stand_in(name, image_map):
            replaced[name] = local
        is_ours = (local or name) in (OUR_BASE, BASE.name)
        found.append(_find(engine, BASE.name if is_ours else local or name, name, report))
        return BASE.tag if is_ours else local or name

    if isinstance(source, str):
        choose(source)
        return Obtained(found[0], replaced)
    text = replace_bases(_read(source.dockerfile), dict(source.arguments), choose)
    inputs = [text, digest_of_tree(source.context), source[2:], [each.id for each in found]]
    tag = f"geode-sandbox/task:{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]}"
    with build_lock(tag, report):
        if not (image := inspect_image(engine, tag, tag)):
            _build(engine, source, text, tag, network, report)
            image = find_image(engine, tag, report)
        mark_used(engine, image.id, tag)
    return Obtained(image, replaced)


def digest_of_tree(top: Path, skip: Collection[str] = ()) -> str:
    """Of its names, modes, links and content, and not of its times or its place."""
    whole = hashlib.sha256()
    for item in sorted(list_tree(top)):
        stop_if_abandoned()
        if item.path.partition("/")[0] in skip:
            continue
        whole.update(os.fsencode(f"{item.path}\0{item.mode if item.path else 0}\0"))
        if stat.S_ISREG(item.mode):
            with open(item.content, "rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        elif stat.S_ISLNK(item.mode):
            whole.update(os.fsencode(item.content) + b"\0")
    return whole.hexdigest()


def _read(dockerfile: Path) -> str:
    if dockerfile.stat().st_size > _MAX_DOCKERFILE:
        raise BuildFailed(f"{dockerfile.name} is over 1 MiB. Move its data to other files.")
    return dockerfile.read_bytes().decode("utf-8-sig", "surrogateescape")


def _find(engine: Engine, name: str, asked: str, report: Report) -> Image:
    try:
        return find_image(engine, name, report)
    except UsageError as error:
        raise BuildFailed(
            f"The image {name!r} is not on this machine and could not be pulled. Load it, or put "
            f"a local one in its place with --image-map {asked.partition('@')[0]}=IMAGE.\n"
            + str(error).splitlines()[-1]
        ) from error


def _build(
    engine: Engine, build: Build, text: str, tag: str, network: str | None, report: Report
) -> None:
    if network == "none" and may_download(text):
        raise BuildFailed(
            "Its Dockerfile has an ADD with a URL or a variable, and the build is to have no "
            "network. Use COPY, or leave out --build-network none."
        )
    options = [f"--build-arg={name}={value}" for name, value in build.arguments]
    options += [f"--target={build.target}"] if build.target else []
    options += [f"--network={network}"] if network else []
    options += ["--force-rm", f"--label={BUILT_LABEL}=1", f"--tag={tag}"]
    with tempfile.TemporaryDirectory() as folder:
        (dockerfile := Path(folder, "Dockerfile")).write_bytes(os.fsencode(text))
        rules = Path(f"{build.dockerfile}.dockerignore")
        if rules.is_file() and not rules.is_symlink():  # BuildKit seeks it beside the Dockerfile.
            shutil.copyfile(rules, f"{dockerfile}.dockerignore")
        command = engine.command("build", *options, f"--file={dockerfile}", str(build.context))
        try:
            run_program(command, report)
        except ProgramFailed as error:
            hint = ""
            if needs_buildkit(text) and _NOT_UNDERSTOOD.search(str(error)):
                hint = " Its syntax needs BuildKit: Docker 23 or newer, with the buildx plug-in."
            raise BuildFailed(f"The image did not build.{hint} Its log ends:\n{error}") from error

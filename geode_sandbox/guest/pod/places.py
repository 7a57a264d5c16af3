"""Where a pod's containers find each other."""

NEW_TOOLBOX = "/toolbox"
"""The toolbox volume, as the init container sees it."""
DOOR_FOLDER = "/door"
"""Only the relay's container has it."""
DOOR = f"{DOOR_FOLDER}/socket"
MEETING = "\0geode-sandbox"
"""An abstract socket, which belongs to the network namespace that the containers share."""

"""Finding, building and delivering images, and the toolbox volume."""

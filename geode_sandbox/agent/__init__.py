"""The model loop: a turn in six phases."""

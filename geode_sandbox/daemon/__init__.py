"""`serve`: one process that runs turns for the CLI, HTTP clients, messengers and jobs."""

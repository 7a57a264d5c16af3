"""`python -m geode_sandbox` is the same as the `geode-sandbox` command."""

from geode_sandbox.cli.main import main

main()

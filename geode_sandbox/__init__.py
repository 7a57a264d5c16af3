"""Run an AI agent on untrusted work, in a container, with a receipt for every change."""

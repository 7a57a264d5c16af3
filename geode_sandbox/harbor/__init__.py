"""Plug-ins for Harbor. Only Harbor loads them, since it needs a newer Python than we do."""

from geode_sandbox.harbor.agent import Agent
from geode_sandbox.harbor.sandbox import Sandbox

__all__ = ["Agent", "Sandbox"]

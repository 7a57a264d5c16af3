"""The one place where the parts are wired into a session."""

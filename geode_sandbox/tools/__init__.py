"""The tools, the plan that binds them, and the gates that every call passes."""

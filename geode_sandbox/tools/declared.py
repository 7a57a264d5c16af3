"""A tool that is known only at run time, by its JSON Schema: a user's own, or an MCP server's."""

from typing import Any, ClassVar, Self

from geode_sandbox.models.calls import check_storable
from geode_sandbox.tools.tool import BadArguments, Tool


class DeclaredTool(Tool):
    declared: ClassVar[dict[str, Any]]
    """The JSON Schema of its arguments."""

    given: dict[str, Any]

    @classmethod
    def parameters(cls) -> dict[str, Any]:
        return cls.declared

    @classmethod
    def parse(cls, arguments: dict[str, Any]) -> Self:
        from jsonschema import Draft202012Validator, exceptions
        from referencing import Registry

        check_storable(arguments)
        # With an empty registry, a `$ref` to an address is never fetched.
        validator = Draft202012Validator(cls.declared, registry=Registry())
        if error := exceptions.best_match(validator.iter_errors(arguments)):
            place = ".".join(map(str, error.absolute_path)) or "arguments"
            raise BadArguments(f"{place}: {error.message[:500]}.")
        return cls(given=arguments)

    def arguments(self) -> dict[str, Any]:
        return self.given

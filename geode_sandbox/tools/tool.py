"""What a tool is: its arguments, what it locks, what it asks of the guest, and what it shows."""

from collections.abc import AsyncIterable, Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict

from geode_sandbox.config.policy import Policy
from geode_sandbox.core.files import Item
from geode_sandbox.core.receipts import Receipt
from geode_sandbox.sandbox.channel import Exchange, Sink
from geode_sandbox.sandbox.outcome import Outcome
from geode_sandbox.tools.locks import Claim

Effect = Literal["read", "mutate", "execute"]

DEFAULT_TIMEOUT = 120
MAX_OUTPUT = 30_000
MAX_TEXT = 64 * 2**20


def _text(value: str) -> str:
    if len(value) > MAX_TEXT:
        raise ValueError(f"it is over {MAX_TEXT} characters. Send it in parts")
    if not value.isascii():
        try:
            value.encode("utf-8", "surrogateescape")
        except UnicodeEncodeError as error:
            raise ValueError("it holds half of a surrogate pair, which is not text") from error
    return value


def _word(value: str) -> str:
    if "\0" in value:
        raise ValueError("it holds a NUL character, which no program can be given")
    return value


def _filled(value: str) -> str:
    if not value:
        raise ValueError("it is empty")
    return value


def _not_from_home(value: str) -> str:
    # Taken literally it would make a folder named ~, which is a hazard to remove on the host.
    if value.partition("/")[0] == "~":
        raise ValueError("only a shell expands ~. Write the home folder's path in full")
    return value


Text = Annotated[str, AfterValidator(_text)]
FilledText = Annotated[Text, AfterValidator(_filled)]
Word = Annotated[Text, AfterValidator(_word)]
FilledWord = Annotated[Word, AfterValidator(_filled)]
Place = Annotated[Word, AfterValidator(_not_from_home)]
FilledPlace = Annotated[Place, AfterValidator(_filled)]


@dataclass
class Order:
    """A request to the guest, with whatever flows beside it."""

    request: dict[str, Any]
    timeout: float | None = DEFAULT_TIMEOUT
    content: bytes | None = None
    """One file's new content."""
    items: Iterable[Item] | None = None
    """A tree's."""
    item_flags: int = 0
    stdin: AsyncIterable[bytes] | None = None
    data: Sink | None = None
    errors: Sink | None = None
    on_sent: Callable[[Exchange], object] | None = None
    amend: Callable[[Receipt], None] | None = None
    """Adds to the receipt once it has its changes, and before it is signed."""


class Tool(BaseModel):
    """The class is the tool, its fields are the schema, and an instance is one call."""

    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True
    )

    name: ClassVar[str]
    description: ClassVar[str] = ""

    @classmethod
    def governed_by(cls) -> str | None:
        """The name that a policy lists it under. None for an act of the operator's own."""
        return cls.name

    def effect(self) -> Effect:
        raise NotImplementedError

    def claims(self) -> tuple[Claim, ...]:
        raise NotImplementedError

    def objection(self, policy: Policy) -> str | None:
        """Why the policy, which allows the tool, does not allow these arguments."""
        return None

    def order(self, policy: Policy) -> Order:
        raise NotImplementedError

    @classmethod
    def show(cls, outcome: Outcome) -> Outcome:
        """The outcome as its caller sees it. It gets no arguments, as `resume` may have none."""
        return outcome


class FileTool(Tool):
    """One that a file worker runs on one path."""

    writes: ClassVar[bool] = False

    def effect(self) -> Effect:
        return "mutate" if self.writes else "read"

    def claims(self) -> tuple[Claim, ...]:
        return Claim("workspace", False), Claim("path", self.writes, narrows=True)

    def request(self, action: str, path: str, policy: Policy, **fields: Any) -> dict[str, Any]:
        # Without bash, a write to .git/config would be a way to make git run a command.
        return {"do": action, "path": path, "outside_git": not allows_bash(policy), **fields}


def allows_bash(policy: Policy) -> bool:
    return policy.tools.ruling("bash").decision == "allow"

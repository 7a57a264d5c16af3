"""[kubernetes] in config.toml: which cluster runs the pods, and where in it."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from geode_sandbox.config.policy import Size
from geode_sandbox.config.toml_files import Table

BackendName = Literal["docker", "kubernetes"]
Name = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]
Repository = Annotated[
    str,
    Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9.:-]*(/[a-z0-9][a-z0-9._-]*)*/?$"),
    AfterValidator(lambda text: text.rstrip("/")),
]


class Toleration(Table, frozen=True):
    key: str | None = None
    operator: Literal["Equal", "Exists"] = "Equal"
    value: str | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None


class KubernetesSettings(Table, frozen=True):
    context: str | None = None
    namespace: Name | None = None
    """By default the context's, or inside a cluster our own pod's."""
    registry: Repository | None = None
    """Where `images push` put our images. With none, the nodes must have them already."""
    pull_secrets: list[Name] = Field(default_factory=list)
    node_selector: dict[str, str] = Field(default_factory=dict)
    tolerations: list[Toleration] = Field(default_factory=list)
    cpu_request: float = Field(0.1, ge=0.001, allow_inf_nan=False)
    memory_request: Size = 512 * 2**20
    """What the scheduler sets aside for a session. The policy has the limits."""
    start_seconds: float = Field(300, gt=0, le=86400)
    """How long a pod may wait for a node and for its images."""

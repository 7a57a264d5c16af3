"""Trying an earlier candidate again, where its first measurement does not stand.

Nothing runs here: the commit is already in the repository, so there is no container.
"""

import hashlib
from pathlib import Path

import pygit2

from geode_sandbox.core.errors import UsageError
from geode_sandbox.crucible.contract import Contract, lies_in
from geode_sandbox.crucible.decision import CONTAMINATED, Verdict
from geode_sandbox.crucible.documents import parse_json
from geode_sandbox.crucible.evidence import NO_USAGE
from geode_sandbox.crucible.records import Proposal, Record, Request, answer
from geode_sandbox.experiments.config import ReplaySettings
from geode_sandbox.experiments.files import D, read_bytes
from geode_sandbox.experiments.producers.base import Charge
from geode_sandbox.experiments.repository import Repository


class ReplayProducer:
    def __init__(self, settings: ReplaySettings, repository: Repository, evaluator: str) -> None:
        self._settings, self._repository, self._evaluator = settings, repository, evaluator

    async def prepare(self, head: str) -> None:
        if not Path(self._settings.source_attempt).is_dir():
            raise UsageError("producer.source_attempt: it is not a folder. Check the path.")

    async def propose(self, request: Request, charge: Charge) -> Proposal:
        source = self._source()
        surface, head = source.mutation.surface, request.parent_sha
        if self._surface(head, surface) != self._surface(source.parent_sha, surface):
            raise UsageError(f"{surface} has changed since the replayed attempt's parent.")
        commit = source.candidate_sha if head == source.parent_sha else self._graft(source, head)
        return answer(request, commit, source.mutation, NO_USAGE)

    def _source(self) -> Proposal:
        proposal = self._pinned(Proposal, "candidate")
        verdict, record = self._pinned(Verdict, "verdict"), self._pinned(Record, "record")
        named = record.proposal_id, record.verdict_id, record.contract_id, record.attempt_id
        if named != (proposal.id, verdict.id, verdict.contract_id, proposal.attempt_id):
            raise UsageError("The replayed attempt's files do not name each other's ids.")
        outcome, has_rows = verdict.verdict, verdict.metric.paired_rows > 0
        if outcome == "INVALID" and CONTAMINATED in verdict.reasons and not has_rows:
            return proposal
        if outcome == "REJECT" and has_rows:
            contract = self._pinned(Contract, "contract")
            if contract.id == verdict.contract_id and contract.evaluator_sha256 != self._evaluator:
                return proposal
        raise UsageError(
            f"This {outcome} cannot be replayed. Only an INVALID from failed infrastructure can, "
            "or a measured REJECT whose evaluator has since changed."
        )

    def _pinned(self, kind: type[D], name: str) -> D:
        path = Path(self._settings.source_attempt, f"{name}.json")
        data = read_bytes(path)
        if hashlib.sha256(data).hexdigest() != getattr(self._settings, f"{name}_sha256"):
            raise UsageError(f"producer.{name}_sha256: it must be the SHA-256 of {path}.")
        return kind.parse(parse_json(data, path), path)

    def _surface(self, commit: str, surface: str) -> dict[str, tuple[pygit2.Oid, int]]:
        entries = self._repository.entries(commit).items()
        return {path: (each.id, each.mode) for path, each in entries if lies_in(path, surface)}

    def _graft(self, source: Proposal, head: str) -> str:
        repository, surface, index = self._repository, source.mutation.surface, pygit2.Index()
        index.read_tree(repository.commit(head).tree)
        for path in self._surface(head, surface):
            index.remove(path)
        for path, entry in repository.entries(source.candidate_sha).items():
            if lies_in(path, surface):
                index.add(entry)
        tree, author = index.write_tree(repository.objects), pygit2.Signature("Crucible", "crucible@localhost")
        message = f"Replay attempt {source.attempt_id}\n"
        return str(repository.objects.create_commit(None, author, author, message, tree, [head]))

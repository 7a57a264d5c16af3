"""Moving a ref so that a crash at any step can be put right: intent, move, receipt."""

from pathlib import Path

from geode_sandbox.core.errors import UsageError
from geode_sandbox.crucible.records import Intent, Receipt
from geode_sandbox.experiments.files import read_document, write_once
from geode_sandbox.experiments.repository import Move, Repository


def carry_out(repository: Repository, intent: Intent, folder: Path, name: str) -> None:
    """Does whichever steps are not yet done, so it is also the recovery."""
    intent_file, receipt_file = folder / f"{name}.intent.json", folder / f"{name}.receipt.json"
    if receipt_file.exists():
        stored = read_document(Intent, intent_file), read_document(Receipt, receipt_file)
        if stored != (intent, intent.receipt()):
            raise UsageError(f"{intent_file} or its receipt names another move. Restore them.")
        return
    moves = [Move(intent.ref, intent.new_sha, intent.expected_old_sha)]
    if intent.witness_ref:
        moves.append(Move(intent.witness_ref, intent.new_sha))
    if not intent_file.exists():
        for move in moves:
            repository.expect(move.ref, move.old)
    write_once(intent_file, intent)
    if any(repository.target(move.ref) != move.new for move in moves):
        repository.move(*moves)
    write_once(receipt_file, intent.receipt())

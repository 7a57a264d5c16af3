"""Bringing a conversation level with the receipts, which are the only record of effects."""

from dataclasses import replace

from geode_sandbox.agent import telling
from geode_sandbox.agent.conversation import Conversation
from geode_sandbox.core.messages import AssistantMessage, ToolResults
from geode_sandbox.core.results import CallResult
from geode_sandbox.store.receipts import ReceiptLog
from geode_sandbox.tools.executor import result_of


def close_batch(conversation: Conversation, results: dict[str, CallResult]) -> None:
    """Give each pending call its one result, in call order."""
    state, message = conversation.state, conversation.messages[-1]
    assert isinstance(message, AssistantMessage)
    answers = (
        telling.tool_result(call, _up_to_date(results.get(operation, telling.NO_RESULT)))
        for call, operation in zip(message.calls, state.pending, strict=True)
    )
    conversation.messages.append(ToolResults(results=tuple(answers)))
    state.pending = []


def catch_up(conversation: Conversation, log: ReceiptLog, between_calls: list[str]) -> None:
    """Close an unfinished batch from its receipts, and tell of all others since the checkpoint."""
    state = conversation.state
    unseen = {receipt.operation: receipt for receipt in log.closed(state.receipts_told)}
    if state.pending:
        results = {}
        for operation in unseen.keys() & state.pending:
            result = result_of(receipt := unseen.pop(operation))
            notes = [telling.INTERRUPTED] if receipt.state == "committed" else []
            results[operation] = replace(result, notes=[*notes, *result.notes])
        close_batch(conversation, results)
    if news := telling.news(unseen.values(), between_calls):
        conversation.say(news)
    state.receipts_told = log.count


def was_settled(conversation: Conversation, log: ReceiptLog) -> bool:
    """Whether the last answer was held back for uncertain receipts that are now all settled."""
    state = conversation.state
    if state.turn.reason != "unverified" or log.unsettled:
        return False
    return any(receipt.tool == "settle" for receipt in log.closed(state.receipts_told))


def _up_to_date(result: CallResult) -> CallResult:
    """An outcome that could not be had or stored at first may be on record by now."""
    receipt = result.receipt
    if result.status == "uncertain" and receipt and receipt.state != "dispatched":
        return result_of(receipt)
    return result

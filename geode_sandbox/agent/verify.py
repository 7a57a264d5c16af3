"""What becomes of a candidate answer: PreVerify, Verify, PostVerify and Stop, in that order."""

from dataclasses import dataclass
from typing import Any

from geode_sandbox.agent import evidence
from geode_sandbox.agent.asking import Asker
from geode_sandbox.agent.checks import Verdict, check_answer
from geode_sandbox.agent.conversation import Conversation
from geode_sandbox.agent.judges import Judge, NoJudgement, ask_judge
from geode_sandbox.agent.state import Candidate
from geode_sandbox.core.events import Working
from geode_sandbox.hooks.chain import Answers, Hooks
from geode_sandbox.tools.calls.executor import Executor

_KEEP = "Your changes so far are still in place: do not repeat them."


@dataclass(frozen=True)
class Verifier:
    executor: Executor
    hooks: Hooks
    check: str | None = None
    check_timeout: float = 600
    judge: Judge | None = None

    @property
    def may_hold(self) -> bool:
        return "PostVerify" in self.hooks

    async def decide(self, answer: Candidate, conversation: Conversation, asker: Asker) -> Verdict:
        """Hooks can only tighten: none turns a failed verdict into a pass."""
        facts: dict[str, Any] = {"answer": answer.text}
        facts["verify_attempt"] = conversation.state.turn.revisions + 1
        before = await self.hooks.run("PreVerify", **facts)
        if before.failure:  # The later hooks still run, since one may hold the answer back.
            verdict = _unjudged(before)
        else:
            verdict = await check_answer(answer, self.executor, self.check, self.check_timeout)
        if unmet := [r for each in before.all("strengthen") for r in each.requirements or ()]:
            listed = "\n- ".join(["These requirements are not met:", *unmet])
            verdict = _tightened(verdict, f"A requirement is not met: {unmet[0]}", listed)
        if verdict.verified is not False and self.judge:
            verdict = await self._ask_judge(self.judge, answer, conversation, asker)

        facts |= {"verified": verdict.verified, "problem": verdict.problem}
        after = await self.hooks.run("PostVerify", **facts)
        if why := after.why("escalate"):
            problem = f"{verdict.problem} It is held, as {why}".strip()
            return Verdict(False if after.failure else verdict.verified, problem, is_held=True)
        verdict = _instructed(verdict, after, "revise")
        facts |= {"verified": verdict.verified, "problem": verdict.problem}
        return _instructed(verdict, await self.hooks.run("Stop", **facts), "continue")

    async def _ask_judge(
        self, judge: Judge, answer: Candidate, conversation: Conversation, asker: Asker
    ) -> Verdict:
        asker.budgets.purse.check()
        asker.emit(Working("Judging the answer"))
        await self.executor.recorder.look()
        shown = await evidence.gather(conversation, self.executor, answer.text)
        try:
            passed, reason, feedback = await ask_judge(judge, shown, asker)
        except NoJudgement as error:
            return Verdict(False, f"It could not be judged (verification_error). {error}")
        if passed:
            return Verdict(True)
        told = f"A judge found that the task is not done. {_KEEP}\n{feedback}"
        return Verdict(False, f"The judge did not pass it: {reason}", told)


def _instructed(verdict: Verdict, answers: Answers, decision: str) -> Verdict:
    if answers.failure:
        return _unjudged(answers)
    if instructions := "\n".join(each.instruction or "" for each in answers.all(decision)):
        return _tightened(verdict, f"It was sent back, as {answers.why(decision)}", instructions)
    return verdict


def _tightened(verdict: Verdict, problem: str, feedback: str) -> Verdict:
    if verdict.verified is not False:
        return Verdict(False, problem, f"{feedback}\n{_KEEP}")
    # A failure that no revision could mend stays one.
    return verdict._replace(feedback=verdict.feedback and f"{verdict.feedback}\n{feedback}")


def _unjudged(answers: Answers) -> Verdict:
    return Verdict(False, f"It could not be verified, as {answers.failure}")

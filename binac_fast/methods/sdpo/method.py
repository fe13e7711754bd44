"""SDPO on sampled tokens: the model scores its own reply again, having read a right sibling or the checker's output."""

from collections.abc import Sequence
from dataclasses import replace

from binac_fast.config.templates import substitute
from binac_fast.methods.episodes import episodes_of
from binac_fast.methods.groups import is_right
from binac_fast.methods.grpo.method import Grpo
from binac_fast.methods.lengths import RETOKENISING
from binac_fast.methods.sdpo.config import SdpoConfig
from binac_fast.methods.sdpo.loss import sdpo_loss
from binac_fast.methods.turns import quoted
from binac_fast.problem import Messages, Problem
from binac_fast.rollout import RolloutContext
from binac_fast.types import Completion, Tree, Update


class Sdpo(Grpo):
    Config = SdpoConfig
    config: SdpoConfig
    multi_turn = False
    reads_verdicts = True

    async def rollout(self, problem: Problem, ctx: RolloutContext) -> Tree:
        """The tree holds the attempts, and then the teacher's turns: the same tokens after a prompt with feedback."""
        tree = await super().rollout(problem, ctx)
        if not (ctx.training and self.config.distillation_weight):
            return tree
        attempts = list(tree.turns)
        trained = [e.turns[0] for e in episodes_of([tree]) if e.reward is not None and not self._masked(e)]
        solutions = {attempt: shown for attempt in trained if (shown := self._solution(attempt, attempts))}
        notes = await self._notes(problem, trained, solutions, ctx)
        taught = [attempt for attempt in trained if attempt in solutions or attempt in notes]
        for attempt in taught:
            turn = ctx.move(attempt, self._reprompt(problem, solutions.get(attempt), notes.get(attempt), ctx))
            tree.turns.append(
                replace(turn, adapter=self.config.teacher, role="teacher", parent=attempt, grade=None, diagnostics="")
            )
        for name, chosen in {"reprompt_sample": taught, "success_sample": solutions, "feedback_used": notes}.items():
            tree.metrics[f"self_distillation/{name}_fraction"] = [attempt in chosen for attempt in attempts]
        return tree

    def _is_right(self, attempt: Completion) -> bool:
        if (threshold := self.config.success_reward_threshold) is None:
            return bool(is_right(attempt))
        return attempt.reward is not None and attempt.reward >= threshold

    def _solution(self, attempt: Completion, group: Sequence[Completion]) -> Completion | None:
        config = self.config
        others = (other for other in group if other is not attempt or not config.dont_reprompt_on_self_success)
        return next(filter(self._is_right, others), None) if config.use_successful_as_teacher else None

    async def _notes(
        self, problem: Problem, attempts: list[Completion], solutions: dict[Completion, Completion], ctx: RolloutContext
    ) -> dict[Completion, str]:
        if not self.config.include_environment_feedback:
            return {}
        served = solutions if self.config.environment_feedback_only_without_solution else {}
        wrong = [attempt for attempt in attempts if not self._is_right(attempt) and attempt not in served]
        notes = await self.diagnose(problem, wrong, ctx) if wrong else []
        return {attempt: note for attempt, note in zip(wrong, notes, strict=True) if note.strip()}

    def _reprompt(
        self, problem: Problem, solution: Completion | None, note: str | None, ctx: RolloutContext
    ) -> Messages:
        config, (*history, question) = self.config, problem.messages
        parts = {"prompt": question["content"], "solution": "", "feedback": ""}
        if solution:
            text = ctx.shorten(quoted(solution), config.max_new_tokens + RETOKENISING)
            parts["solution"] = substitute(config.solution_template, successful_previous_attempt=text)
        if note:
            text = ctx.shorten(note, config.max_diagnostic_tokens)
            parts["feedback"] = substitute(config.feedback_template, feedback_raw=text)
        return [*history, {**question, "content": substitute(config.reprompt_template, **parts)}]

    def _teaches(self, tree: Tree) -> bool:
        return bool(_teacher_turns([tree])) or (self.config.distillation_weight < 1 and super()._teaches(tree))

    def _update(self, trees: Sequence[Tree], ctx: RolloutContext) -> Update:
        """Under any normaliser, self-distillation is a mean over a reply's tokens and then over the replies."""
        config, update, taught = self.config, super()._update(trees, ctx), _teacher_turns(trees)
        normaliser, replies = (sum(ctx.gather([own])) for own in (update.normaliser, len(episodes_of(trees))))
        share = config.distillation_weight
        examples = [
            replace(e, reward=(1 - share) * e.reward, teacher=taught.get(e.completion)) for e in update.examples
        ]
        averages = ("teacher", config.teacher_update_rate) if config.teacher == "teacher" else None
        update = replace(update, examples=examples, averages=averages)
        if not taught:
            return update
        loss = self._loss(sdpo_loss, weight=share * normaliser / replies, ratio_cap=config.distillation_is_clip)
        return replace(update, loss=loss, needs_advantage=True)


def _teacher_turns(trees: Sequence[Tree]) -> dict[Completion | None, Completion]:
    """The teacher's turn for each attempt that has one."""
    return {turn.parent: turn for tree in trees for turn in tree.turns if turn.role == "teacher"}

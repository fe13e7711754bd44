"""GRPO: an episode's advantage is its reward over its group's mean. The settings have TRL's names and meanings."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

from binac_fast.methods.base import Method
from binac_fast.methods.episodes import Episode, episode_evaluation, episode_metrics, episodes_of, play
from binac_fast.methods.groups import Scores, deviation, groups, mean, mean_rewards
from binac_fast.methods.grpo.config import GrpoConfig
from binac_fast.methods.grpo.loss import grpo_loss
from binac_fast.problem import Problem
from binac_fast.rollout import RolloutContext
from binac_fast.types import Example, Loss, Metrics, Tree, Update
from binac_kernels.head import Objective

STD_FLOOR = 1e-4


class Grpo(Method[GrpoConfig]):
    Config = GrpoConfig
    multi_turn = True

    async def rollout(self, problem: Problem, ctx: RolloutContext) -> Tree:
        tree = await play(self, problem, ctx)
        if ctx.training:
            tree.metrics = episode_metrics(tree.episodes) if problem.environment else mean_rewards(tree.turns)
            tree.metrics["frac_reward_zero_std"] = [deviation(episode.reward for episode in tree.episodes) == 0]
        return tree

    async def evaluation(self, trees: Sequence[Tree], ctx: RolloutContext) -> Metrics:
        if any(tree.problem.environment for tree in trees):
            return episode_evaluation(trees, ctx)
        return await super().evaluation(trees, ctx)

    def further_problems(self, trees: Sequence[Tree], ctx: RolloutContext) -> int:
        """As many as should fill the step at the rate of useful groups so far, and at least half a batch."""
        config = self.config
        if not config.dynamic_sampling:
            return 0
        useful = ctx.gather(self._useful(trees, ctx))
        drawn, found = len(useful), sum(useful)
        ctx.metrics |= {"dynamic_sampling/drawn": [drawn], "dynamic_sampling/kept": [found]}
        if found >= config.problems:
            return 0
        expected = (config.problems - found) * (drawn + 1) / (found + 1)
        return min(math.ceil(max(expected, config.problems / 2)), config.most_problems - drawn)

    async def updates(self, trees: Sequence[Tree], ctx: RolloutContext) -> list[Update]:
        kept = list(compress(trees, self._useful(trees, ctx))) if self.config.dynamic_sampling else trees
        return [self._update(kept, ctx)] * self.config.num_iterations

    def _useful(self, trees: Sequence[Tree], ctx: RolloutContext) -> list[bool]:
        """Whether dynamic sampling keeps each group.

        If any reply on any rank shows that the reward does not mean right or wrong, no reply counts as either.
        """
        grades = {turn: turn.grade for tree in trees for turn in tree.turns if turn.grade}
        if any(ctx.gather([any(grade.no_verdict for grade in grades.values())])) or not ctx.has_accuracy:
            for turn, grade in grades.items():
                turn.grade = replace(grade, correct=None)
        return [self._teaches(tree) for tree in trees]

    def _teaches(self, tree: Tree) -> bool:
        """Whether a trained episode has an advantage. As in DAPO, a group that is all right or all wrong has none."""
        episodes = episodes_of([tree])
        if {episode.turns[-1].correct for episode in episodes if episode.reward is not None} in ({True}, {False}):
            return False
        centre = mean(episode.reward for episode in episodes)
        return any(episode.reward not in (None, centre) and not self._masked(episode) for episode in episodes)

    def _masked(self, episode: Episode) -> bool:
        return self.config.mask_truncated_completions and any(turn.cut_off for turn in episode.turns)

    def _update(self, trees: Sequence[Tree], ctx: RolloutContext) -> Update:
        """An episode's actions share its advantage, and count as one completion in the normaliser."""
        config, episodes, examples = self.config, episodes_of(trees), []
        for episode, advantage in zip(episodes, self._advantages([e.reward for e in episodes], ctx), strict=True):
            weight = 1 / sum(len(turn.ids) for turn in episode.turns) if config.loss_type == "grpo" else 1.0
            if not self._masked(episode):
                examples += [Example(turn, advantage, weight=weight) for turn in episode.turns]
        tokens = sum(len(example.completion.ids) for example in examples)
        normalisers = {"grpo": len(episodes), "dr_grpo": len(episodes) * config.max_new_tokens}
        normaliser = normalisers.get(config.loss_type, tokens)
        update = Update("actor", examples, normaliser, self._objective)
        if config.importance_sampling_level == "sequence" or (config.beta and config.use_bias_correction_kl):
            return replace(update, loss=self._loss(grpo_loss), needs_advantage=True)
        return update

    @property
    def _objective(self) -> Objective:
        config = self.config
        kind = "cispo" if config.loss_type == "cispo" else "clip"
        return Objective(epsilon=config.epsilon, epsilon_high=config.upper_epsilon, beta=config.beta, kind=kind)

    def _loss(self, function: Loss, **options: Any) -> Loss:
        """`grpo_loss`, or a function that extends it, under this run's settings."""
        config = self.config
        if not config.beta:
            options["ref_logp"] = None  # so that the learner makes no pass under the reference
        return partial(
            function,
            objective=self._objective,
            sequence_ratio=config.importance_sampling_level == "sequence",
            weighted_kl=bool(config.beta) and config.use_bias_correction_kl,
            **options,
        )

    def _advantages(self, scores: Scores, ctx: RolloutContext) -> list[float]:
        scaling = self.config.scale_rewards
        batch_deviation = deviation(ctx.gather(scores)) if scaling == "batch" else 0.0
        advantages = []
        for group in groups(scores, self.config.group_size):
            centre = mean(group) or 0.0
            scale = {"group": deviation(group) + STD_FLOOR, "batch": batch_deviation + STD_FLOOR, "none": 1.0}[scaling]
            advantages += [0.0 if score is None else (score - centre) / scale for score in group]
        return advantages

"""A method of your own: REINFORCE with the mean reward of a reply's siblings as its baseline (RLOO).

python train.py --method examples/rloo.py:Rloo --length-penalty 0.01
"""

from collections.abc import Sequence
from statistics import mean

from binac_fast import Config, Example, Method, Objective, Problem, RolloutContext, Tree, Update, setting


class RlooConfig(Config):
    length_penalty: float = setting(0.0, "taken from a reply's reward for each of its tokens", public=True)


class Rloo(Method[RlooConfig]):
    Config = RlooConfig

    async def rollout(self, problem: Problem, ctx: RolloutContext) -> Tree:
        replies = await self.attempt(problem, ctx)  # --group-size of them in training, and otherwise one
        await ctx.grade(problem, replies)
        tree = Tree(problem, replies, {"reward": [reply.reward for reply in replies]})
        scores = {r: r.reward - self.config.length_penalty * len(r.ids) for r in replies if r.reward is not None}
        for reply, score in scores.items():
            if others := [scores[other] for other in scores if other is not reply]:
                tree.examples.append(Example(reply, score, baseline=mean(others)))
        return tree

    async def updates(self, trees: Sequence[Tree], ctx: RolloutContext) -> list[Update]:
        config, examples = self.config, [example for tree in trees for example in tree.examples]
        objective = Objective(epsilon=config.epsilon, epsilon_high=config.upper_epsilon, beta=config.beta)
        return [Update("actor", examples, normaliser=len(examples), objective=objective)]

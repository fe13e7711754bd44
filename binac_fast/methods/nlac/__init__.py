"""NLAC: a critic learns to describe an action's future from replayed transitions, and the actor imitates the
actions that it refines by the critic's words. Both losses are cross-entropies; there is no policy gradient."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, model_validator

from binac_fast.config import Config, Count, Length, Positive, Size, setting
from binac_fast.types import Example, Metrics, Reply, Rollout, Sample, Update
from binac_fast.methods._base import Method, cross_entropy
from binac_fast.methods._episodes import Episode, Limits, Player, Transition, follow
from binac_fast.methods._groups import groups, mean_rewards, repeat
from binac_fast.methods.nlac.replay import Replay
from binac_fast.methods._templates import FIELD, RETOKENISING, fill, filled_length, quoted, turn_overhead
from binac_fast.methods.nlac.verdicts import log_odds, read_verdict, verdict_metrics, with_verdict
from binac_fast.problem import Messages, Problem
from binac_fast.tasks import is_multi_turn

SUCCESSOR = "Will that reply lead to success? Say Good or Bad, then what happens next and what would be better."
BACKUP = (
    "That reply earned the reward {reward}. {observation}\n\nWhat follows: {future}\n\n"
    "Judge the reply, as if foreseeing all this. Begin with the word Good if it leads to success, else Bad. "
    "Then say briefly what happens next and what would be better."
)
REFINEMENT = "Critique: {critique}\n\nGive your reply again, improved if it can be.\n\n{request}"
ENDINGS = {True: "It ends in success.", False: "It ends in failure."}
TEMPLATE_FIELDS = {  # (required, optional)
    "successor": (set(), set()),
    "backup": ({"future"}, {"reward", "observation"}),
    "refinement": ({"critique"}, {"request"}),
}
# In log-odds. A young critic slightly overrates actions that it has never seen, which the actor would then learn.
MARGIN = 1.0
REWARD_TOKENS = 13  # the characters of the longest number in the format g


class NlacConfig(Config):
    CPU: ClassVar[dict[str, Any]] = Config.CPU | {
        "max_observation_tokens": 96,
        "max_history_tokens": 768,
        "replay_batch": 16,
        "temperature": 0.7,
        # The CPU's default model can neither write a backup nor follow a critique.
        "backup": "template",
        "distil": "best",
        "target_rate": 0.2,
    }

    group_size: Count = setting(1, "attempts a problem")
    max_turns: Count = setting(20, "an episode that is not over after this many actions is lost")
    max_observation_tokens: Count = setting(256, "longer observations are shortened")
    max_history_tokens: Count = setting(2048, "an episode that adds more than this to its problem is lost")
    replay_size: Count = setting(2048, "the latest transitions that are kept")
    replay_batch: Count = setting(64, "transitions replayed a step, over all processes")
    minibatches: Count = setting(1, "optimiser steps that the replayed transitions are divided among")
    priority_exponent: Annotated[float, Field(ge=0, le=1)] = setting(
        0.5, "replay goes by the critic's loss to this power"
    )
    backup: Literal["model", "template"] = setting("model", "what writes the critic's target")
    target_rate: Annotated[float, Field(gt=0, le=1)] = setting(
        0.005, "how far the target moves towards the critic at each update"
    )
    refinements: Count = setting(1, "refined actions a critique")
    distil: Literal["refined", "best"] = setting("refined", "best: only what the critic prefers")
    critic_warmup: Size = setting(0, "steps in which only the critic trains")
    critic_lr: Positive | None = setting(None, "--lr unless given")
    init_critic: str | None = setting(None, "a PEFT LoRA folder that the critic starts from", path=True)
    successor_template: str = setting(SUCCESSOR, "the critic's turn after an action")
    backup_template: str = setting(BACKUP, "the target's turn, with {future}, {observation} and {reward}")
    refinement_template: str = setting(REFINEMENT, "the refinement's turn, with {critique} and {request}")

    @model_validator(mode="after")
    def _workable(self) -> "NlacConfig":
        if self.minibatches > self.replay_batch:
            raise ValueError(f"--minibatches {self.minibatches} is more than --replay-batch {self.replay_batch}")
        if self.max_observation_tokens >= self.max_history_tokens:
            raise ValueError("--max-history-tokens must be more than --max-observation-tokens")
        every = {field for fields in TEMPLATE_FIELDS.values() for field in chain(*fields)}
        for name, (required, optional) in TEMPLATE_FIELDS.items():
            found = every.intersection(FIELD.findall(getattr(self, f"{name}_template")))
            for field in sorted(required - found):
                raise ValueError(f"--{name}-template must hold {{{field}}}")
            for field in sorted(found - required - optional):
                raise ValueError(f"--{name}-template has no field {{{field}}}")
        return self

    def learning_rates(self) -> dict[str, float | None]:
        return {"actor": self.lr, "critic": self.critic_lr or self.lr, "target": None}

    def starting_adapters(self) -> dict[str, str | None]:
        return {"actor": self.init_adapter, "critic": self.init_critic, "target": self.init_critic}

    def longest(self, prompt_tokens: int, length: Length) -> int:
        critique, observation = self.max_feedback_tokens + RETOKENISING, self.max_observation_tokens
        future = max(critique, *map(length, ENDINGS.values()))
        backup = filled_length(
            self.backup_template, length, future=future, observation=observation, reward=REWARD_TOKENS
        )
        refinement = filled_length(self.refinement_template, length, critique=critique, request=observation)
        turn = max(max(backup, length(self.successor_template)) + critique, refinement + self.max_new_tokens)
        state = prompt_tokens + (self.max_history_tokens if is_multi_turn(self.task) else 0)
        return state + self.max_new_tokens + 2 * RETOKENISING + turn_overhead(length) + turn


class Nlac(Method[NlacConfig]):
    Config = NlacConfig
    multi_turn = True
    reads_verdicts = True

    @cached_property
    def replay(self) -> Replay:
        """The same on every rank, so that one without problems still takes its share of the batch."""
        return Replay(self.config.replay_size, self.config.priority_exponent)

    @cached_property
    def player(self) -> Player:
        config = self.config
        limits = Limits(
            turns=config.max_turns,
            action_tokens=config.max_new_tokens + RETOKENISING,
            observation_tokens=config.max_observation_tokens,
            history_tokens=config.max_history_tokens,
        )
        return Player(self, limits)

    def collect(self, problems: Sequence[Problem], step: int) -> Rollout:
        config, world, replay = self.config, self.world, self.replay
        episodes = self.player.play(repeat(problems, config.group_size), config.temperature, training=True)
        rollout = _summary(episodes)
        replay.add(chain(*world.gather([transition for episode in episodes for transition in episode.transitions])))
        drawn = world.share(replay.draw(config.replay_batch, np.random.default_rng([config.seed, step])))
        batch = [replay.transitions[place] for place, _ in drawn]
        rollout.metrics["replay/size"] = [len(replay.transitions)]

        targets = self._targets(batch, rollout)
        losses = [-statistics.fmean(logp) for logp in self.policy.score(targets, "critic")]
        replay.prioritise(chain(*world.gather([(n, loss) for (n, _), loss in zip(drawn, losses, strict=True)])))
        examples = [Example(target, 1.0, weight=weight) for target, (_, weight) in zip(targets, drawn, strict=True)]
        rollout.updates += self._cross_entropy("critic", examples, averages=("target", config.target_rate))
        if step > config.critic_warmup:
            improved = self._improve([transition.state for transition in batch], rollout)
            rollout.updates += self._cross_entropy("actor", [Example(reply, 1.0) for reply in improved], config.beta)
        return rollout

    def evaluate(self, problems: Sequence[Problem]) -> Rollout:
        """The actor plays alone. Afterwards the critic's verdict on each action is compared with how the game ended."""
        episodes = self.player.play(problems, self.config.evaluation_temperature, training=False)
        ended = [
            (t, episode.success) for episode in episodes if episode.success is not None for t in episode.transitions
        ]
        odds = log_odds(self.policy, [transition.then(self.config.successor_template) for transition, _ in ended])
        rollout = _summary(episodes)
        rollout.metrics |= self.accuracy("accuracy", [episode.turns[-1] for episode in episodes])
        every_odds = list(chain(*self.world.gather(odds)))
        wins = list(chain(*self.world.gather([won for _, won in ended])))
        if self.world.leads:  # the AUC pairs actions across the ranks, and is counted once
            rollout.metrics |= verdict_metrics(every_odds, wins)
        return rollout

    def solve(self, problem: Problem) -> list[Sample]:
        return self.player.play([problem], self.config.evaluation_temperature, training=False)[0].turns

    def state(self) -> Any:
        return self.replay.state()

    def restore(self, state: Any) -> None:
        self.replay.restore(state)

    def _targets(self, batch: Sequence[Transition], rollout: Rollout) -> list[Reply]:
        """The language Bellman backup of each transition, as the critic's reply to its state and action alone."""
        config = self.config
        # The next action is the present actor's, not the replayed episode's: that is what makes it off-policy.
        going_on = [transition.then(transition.observation) for transition in batch if transition.success is None]
        actions = [Sample("next_action", reply) for reply in self.player.act(going_on, config.temperature)]
        # At any temperature but 1, each backup would push the verdicts' odds further from even.
        foreseen = self._critique(actions, "future", "target", 1.0)
        rollout.samples += actions + foreseen
        texts = (self._bounded(quoted(future.reply)) for future in foreseen)
        futures = [next(texts) if t.success is None else ENDINGS[t.success] for t in batch]

        requests = [transition.then(config.successor_template) for transition in batch]
        if config.backup == "model":
            merges = [
                t.then(fill(config.backup_template, reward=f"{t.reward:g}", observation=t.observation, future=future))
                for t, future in zip(batch, futures, strict=True)
            ]
            written = self.policy.sample(merges, "target", config.max_feedback_tokens, config.temperature)
            rollout.samples += [Sample("backup", reply) for reply in written]
            accounts = list(map(quoted, written))
        else:
            accounts = [_merge(*pair) for pair in zip(batch, futures, strict=True)]
        targets = [
            self.policy.write(request, self.policy.shorten(_tidy(account), config.max_feedback_tokens), "critic")
            for request, account in zip(requests, accounts, strict=True)
        ]
        rollout.samples += [Sample("critic_target", target) for target in targets]
        verdicts = [read_verdict(target.text)[0] for target in targets]
        rollout.metrics["backup/good_ratio"] = [verdict is True for verdict in verdicts]
        rollout.metrics["backup/unparsed_ratio"] = [verdict is None for verdict in verdicts]
        return targets

    def _improve(self, states: Sequence[Messages], rollout: Rollout) -> list[Reply]:
        """Act, critique and refine. Returns the actions to imitate, as replies to their states alone."""
        config, n = self.config, self.config.refinements
        drafts = [Sample("draft", reply) for reply in self.player.act(states, config.temperature)]
        critiques = self._critique(drafts, "feedback", "critic", config.temperature)
        requests = [self._refinement_request(d.reply, quoted(c.reply)) for d, c in zip(drafts, critiques, strict=True)]
        refined = self.player.act(repeat(requests, n), config.temperature)
        rollout.samples += drafts + critiques
        rollout.samples += [
            Sample("refinement", r, parent=c) for r, c in zip(refined, repeat(critiques, n), strict=True)
        ]

        actions = [self.policy.move(reply, state) for reply, state in zip(refined, repeat(states, n), strict=True)]
        originals = [replace(draft.reply, logp=None, version=None) for draft in drafts]
        if config.distil == "best":
            candidates = [
                c for draft, others in zip(originals, groups(actions, n), strict=True) for c in (draft, *others)
            ]
            odds = log_odds(self.policy, [self._successor_request(candidate) for candidate in candidates])
            actions = [candidates[k * (n + 1) + _preferred(row)] for k, row in enumerate(groups(odds, n + 1))]
        else:
            originals = repeat(originals, n)
        rollout.metrics["refinement/changed_ratio"] = [
            a.text != b.text for a, b in zip(actions, originals, strict=True)
        ]
        return actions

    def _critique(self, actions: Sequence[Sample], role: str, adapter: str, temperature: float) -> list[Sample]:
        requests = [self._successor_request(action.reply) for action in actions]
        replies = self.policy.sample(requests, adapter, self.config.max_feedback_tokens, temperature)
        return [Sample(role, reply, parent=action) for reply, action in zip(replies, actions, strict=True)]

    def _successor_request(self, action: Reply) -> Messages:
        return follow(action.messages, self.player.action(action), self.config.successor_template)

    def _refinement_request(self, draft: Reply, critique: str) -> Messages:
        config, request = self.config, draft.messages[-1]["content"]
        if self.policy.length(request) > config.max_observation_tokens:
            request = ""  # it stands whole in the conversation, and a part of it would mislead
        text = fill(config.refinement_template, critique=self._bounded(critique), request=request)
        return follow(draft.messages, self.player.action(draft), text)

    def _bounded(self, critique: str) -> str:
        return self.policy.shorten(critique, self.config.max_feedback_tokens + RETOKENISING)

    def _cross_entropy(
        self, adapter: str, examples: Sequence[Example], beta: float = 0.0, averages: tuple[str, float] | None = None
    ) -> list[Update]:
        objective, count = cross_entropy(beta), self.config.minibatches
        parts = [examples[start::count] for start in range(count)]
        return [
            Update(adapter, part, sum(len(example.reply.ids) for example in part), objective, averages=averages)
            for part in parts
        ]


def _preferred(odds: Sequence[float]) -> int:
    """The place of the candidate to imitate. The first is the actor's own action."""
    return int(np.argmax([odds[0] + MARGIN, *odds[1:]]))


def _merge(transition: Transition, future: str) -> str:
    """The backup by rule. A future without a verdict counts as a loss, as a table of values starts at 0."""
    reward = f"Reward {transition.reward:g}. " if transition.reward else ""
    if transition.success is not None:
        return with_verdict(transition.success, reward + (transition.observation or future))
    good, account = read_verdict(future)
    return with_verdict(bool(good), reward + transition.observation + ("" if good is None else f" Then: {account}"))


def _tidy(account: str) -> str:
    """With its verdict spelled as `log_odds` looks for it."""
    good, rest = read_verdict(account)
    return account if good is None else with_verdict(good, rest)


def _summary(episodes: Sequence[Episode]) -> Rollout:
    ended = [episode for episode in episodes if episode.success is not None]
    turns = [turn for episode in episodes for turn in episode.turns]
    metrics: Metrics = mean_rewards(turns) | {
        "reward": [episode.reward for episode in ended],
        "episodes/turns": [len(episode.turns) for episode in ended],
        "episodes/truncated_ratio": [episode.truncated for episode in ended],
    }
    return Rollout(turns, metrics)


METHOD = Nlac

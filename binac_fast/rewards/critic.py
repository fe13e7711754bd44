"""The frozen critic at --critic-url."""

from collections.abc import Sequence

from binac_fast.config.critic import RemoteCriticConfig
from binac_fast.rewards.columns import final_text
from binac_fast.rewards.endpoint import Answer, Connection, CutOff, Endpoint, Query
from binac_fast.rewards.score import Failure

MOST_FAILURES = 64  # calls in a row, after which a server that still answers a small request is given up too


class RemoteCritic(Connection):
    """Each answer is a feedback without its thought, or a Failure."""

    def __init__(self, config: RemoteCriticConfig) -> None:
        endpoint = Endpoint(
            config.critic_url or "",
            config.critic_model or "",
            timeout=config.critic_timeout,
            retries=config.critic_retries,
            concurrency=config.critic_concurrency,
            max_tokens=config.critic_max_tokens or config.max_feedback_tokens,
            role="critic",
        )
        super().__init__(endpoint)
        self._failures = 0

    def complete(self, queries: Sequence[Query]) -> list[Answer]:
        answers = [Answer(_feedback(reply), tokens) for reply, tokens in super().complete(queries)]
        reasons = [answer.reply.reason for answer in answers if isinstance(answer.reply, Failure)]
        self._failures = self._failures + len(reasons) if len(reasons) == len(answers) else 0
        if self._failures >= MOST_FAILURES and not self.outage:
            self.outage = f"{reasons[0]}, like the {self._failures - 1} calls before it"
        return answers


def _feedback(reply: str | Failure) -> str | Failure:
    if isinstance(reply, Failure):
        return Failure(f"the critic failed: {reply.reason}")
    if not (text := final_text(reply).strip()):
        return Failure("the critic failed: its reply holds no feedback")
    return CutOff(text) if isinstance(reply, CutOff) else text

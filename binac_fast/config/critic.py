"""The settings of a critic that runs on a server."""

from functools import partial
from typing import Self

from pydantic import model_validator

from binac_fast.config.base import Config
from binac_fast.config.fields import Count, Positive, Size, setting

_critic = partial(setting, group="a critic on a server", use="answering", change="on resume")


class RemoteCriticConfig(Config):
    critic_url: str | None = _critic(
        None, "an OpenAI-compatible endpoint for the critic; implies --critic frozen", url=True
    )
    critic_model: str | None = _critic(None, "the model's name at --critic-url", public=False, change="in use")
    critic_timeout: Positive = _critic(120.0, "seconds for one call to --critic-url")
    critic_retries: Size = _critic(3, "further tries after a failed call to --critic-url")
    critic_concurrency: Count = _critic(8, "calls to --critic-url at one time")
    critic_max_tokens: Count | None = _critic(
        None, "the longest reply from --critic-url, with its thought; --max-feedback-tokens unless given"
    )

    @model_validator(mode="after")
    def _named(self) -> Self:
        if (self.critic_url is None) != (self.critic_model is None):
            raise ValueError("--critic-url and --critic-model go together")
        return self

"""The settings that every method has. Flags, --help, config files and the Python API all derive from these classes."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from binac_fast.config.fields import Count, Length, Named, NonNegative, Positive, Size, mark, setting
from binac_fast.config.objects import Objects

MOST_REPLIES = 2**24  # at one time: far more than fit in memory


class Config(BaseModel):
    """The defaults here suit gemma-2b on a 24 GB GPU. `CPU` and a task's `defaults` replace some of them."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    CPU: ClassVar[dict[str, Any]] = {
        "model": "smollm2-135m",
        "steps": 40,
        "problems": 4,
        "max_new_tokens": 128,
        "max_prompt_tokens": 512,
        "max_feedback_tokens": 16,
        "max_diagnostic_tokens": 96,
        "eval_size": 64,
        "lr": 5e-4,
        "max_staleness": 0,
    }

    model: str = setting("gemma-2b", "an alias, a Hub id or a folder")
    method: str = setting("binac", "the training method: a built-in one, or FILE.py:CLASS")
    task: str = setting("numbers", "the problems and their grader, or FILE.py:CLASS; with --data alone, custom")
    data: str | None = setting(None, "training problems: a JSONL, JSON, CSV or Parquet file, or a Hub id", path=True)
    eval_data: str | None = setting(None, "evaluation problems; without it a share of --data is held out", path=True)
    column: list[str] = setting(
        [], "ROLE=NAME: the data's column for a role such as prompt; a+b joins two", public=False
    )
    raw_prompts: bool = setting(False, "feed string prompts as they are, with no chat template; implies scope all")
    reward: list[str] = setting(
        [], "FILE.py:FUNC, package.module:FUNC, a built-in grader or judge; replaces the task's grader"
    )
    env: str | None = setting(None, "FILE.py:CLASS, a multi-turn environment of your own; implies --task interactive")
    reward_weights: list[float] | None = setting(None, "one weight for each --reward")
    accuracy_reward: str | None = setting(None, "of several --reward functions, the one that accuracy follows")
    accuracy_threshold: float | None = setting(
        None, "the least value of your reward function that counts as right, if it gives more than 0 and 1"
    )
    reward_feedback: Literal["train", "always", "never"] = setting(
        "train", "when a reward's feedback text joins the diagnostics; always suits text that reveals no verdict"
    )
    judge_url: str | None = setting(
        None, "an OpenAI-compatible endpoint for the judge, in place of the base model", public=False
    )
    judge_model: str | None = setting(None, "the model's name at --judge-url", public=False)
    judge_timeout: Positive = setting(120.0, "seconds for one call to --judge-url")
    judge_retries: Size = setting(3, "further tries after a failed call to --judge-url")
    judge_concurrency: Count = setting(8, "calls to --judge-url at one time")
    judge_max_tokens: Count = setting(256, "the judge's longest reply")
    judge_critiques: bool = setting(False, "add the judge's critique, written without the answer, to the diagnostics")
    unsafe_code: bool = setting(False, "run generated code outside the sandbox")

    steps: Size = setting(200, "training steps")
    epochs: Positive | None = setting(None, "passes over the training problems, in place of --steps")
    token_budget: Count | None = setting(None, "stop before --steps, once training has generated this many tokens")
    problems: Count = setting(8, "problems a step, over all processes")
    group_size: Count = setting(8, "attempts a problem")
    max_new_tokens: Count = setting(512, "the longest attempt or revision")
    max_feedback_tokens: Count = setting(128, "the longest feedback")
    max_diagnostic_tokens: Count = setting(256, "longer diagnostics are shortened")
    max_prompt_tokens: Count = setting(1024, "longer problems are skipped")
    temperature: Positive = setting(1.0, "the actor's sampling temperature in training")
    top_p: Annotated[float, Field(gt=0, le=1)] = setting(
        1.0, "the actor samples from the likeliest tokens that reach this probability; 1 is off"
    )
    top_k: Size = setting(0, "the actor samples from this many of the likeliest tokens; 0 is off")
    template_arguments: dict[str, Any] = setting({}, "a JSON object of arguments for the chat template")
    seed: Annotated[int, Field(ge=0, lt=2**63)] = setting(
        0, "seeds the adapters, the order of problems and the sampling"
    )

    lr: Positive = setting(5e-5, "AdamW's learning rate")
    lr_schedule: Literal["constant", "linear", "cosine"] = setting("constant", "the decay towards 0 at --steps")
    warmup_steps: Size = setting(0, "steps over which the learning rate rises")
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = setting(0.0, "the same as a share of all steps")
    weight_decay: NonNegative = setting(0.0, "AdamW's weight decay")
    max_grad_norm: Positive = setting(1.0, "an adapter's gradient is clipped to this norm")
    epsilon: NonNegative = setting(0.2, "the ratio is clipped below at 1 - epsilon")
    epsilon_high: NonNegative | None = setting(None, "and above at 1 + epsilon_high; epsilon unless given")
    beta: NonNegative = setting(0.0, "the weight of the k3 KL term to the starting policy")
    patience: Count = setting(20, "stop after this many steps in a row without any advantage")

    lora_rank: Count = setting(16, "the adapters' rank")
    lora_alpha: Positive = setting(32.0, "an adapter is scaled by alpha / rank")
    target_modules: list[str] | None = setting(
        None, "the linear layers to adapt, such as q_proj v_proj; all of them unless given"
    )
    adapter_scope: Literal["reply", "all"] = setting("all", "an adapter acts on the last reply, or on every token")
    init_adapter: str | None = setting(None, "a PEFT LoRA folder that the actor starts from", path=True)

    eval_size: Size = setting(500, "at most this many held-out problems; 0 turns evaluation off")
    eval_split: Literal["test", "validation"] = setting(
        "test", "validation: evaluate on --eval-size training problems that are set aside, to choose settings by"
    )
    eval_every: Size = setting(0, "also evaluate every this many steps, not only before and after")
    eval_every_tokens: Size = setting(0, "and every this many generated tokens")
    eval_samples: Count = setting(1, "answers a problem in evaluation, for pass@k")
    eval_temperature: NonNegative | None = setting(None, "greedy for one sample, else --temperature, unless given")

    out: str | None = setting(None, "the run's folder; a new one under runs/ unless given")
    resume: bool = setting(False, "continue the run in --out, or the latest under runs/")
    trust_run: bool = setting(False, "let a run from someone else run its code and reach its servers")
    accept_changed_data: bool = setting(False, "let --resume go on although the problems are not the checkpoint's")
    save_every: Count = setting(10, "steps between checkpoints")
    keep_checkpoints: Count = setting(3, "how many of the latest to keep, besides the best on validation")
    report_to: list[Literal["tensorboard", "wandb"]] = setting([], "also log there", public=False)

    device: Literal["cpu", "cuda"] = setting("cuda", "cuda where there is a GPU, unless given")
    dtype: Literal["float32", "bfloat16"] | None = setting(
        None, "the activations' precision; unless given, bfloat16 on a GPU and on a CPU with instructions for it"
    )
    kernels: Literal["auto", "torch", "triton"] = setting(
        "auto", "torch: plain torch ops; otherwise each op takes its fastest variant that passes a check"
    )
    cache_tokens: Count | None = setting(None, "the KV cache's size; from the free memory unless given")
    micro_batch_tokens: Count | None = setting(None, "tokens in one backward pass; from the free memory unless given")
    decode_rows: Count | None = setting(None, "replies sampled at once, here or on a server; 256 on a GPU, 64 on a CPU")
    max_staleness: Annotated[int, Field(ge=0, le=8)] = setting(
        1, "by how many steps' updates a reply may lag; above 0, later steps are sampled beside this one"
    )
    draft_tokens: Annotated[int, Field(ge=0, le=31)] = setting(
        7, "the longest draft in speculative decoding, which changes no reply; 0 for none"
    )
    rollout_server: str | None = setting(
        None, "the URL of a `vllm serve` to sample from; implies scope all", public=False
    )

    _objects: Objects = PrivateAttr(default_factory=Objects)

    @field_validator("method", "task", "data", "eval_data", "reward", "env", mode="wrap")
    @classmethod
    def _keep_objects(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """pydantic would make a plain text of a `Named`."""
        valid = validate(value)
        return (
            value if any(isinstance(item, Named) for item in (value if isinstance(value, list) else [value])) else valid
        )

    @model_validator(mode="after")
    def _consistent(self) -> "Config":
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward):
            raise ValueError(f"{len(self.reward_weights)} --reward-weights for {len(self.reward)} --reward functions")
        if (self.judge_url is None) != (self.judge_model is None):
            raise ValueError("--judge-url and --judge-model go together")
        if self.rollout_server and self.adapter_scope == "reply":
            raise ValueError("--rollout-server needs --adapter-scope all: vLLM refuses Activated LoRA")
        if self.raw_prompts and self.adapter_scope == "reply":
            raise ValueError("--raw-prompts needs --adapter-scope all: no assistant header shows where a reply starts")
        if self.rollout_server and (self.top_k or self.top_p < 1):
            raise ValueError("--rollout-server needs --top-k 0 and --top-p 1: vLLM's log-probs would be truncated too")
        if self.eval_samples > 1 and self.eval_temperature == 0:
            raise ValueError("--eval-samples above 1 needs an --eval-temperature above 0")
        if self.most_problems * self.group_size > MOST_REPLIES or self.eval_samples > MOST_REPLIES:
            raise ValueError(
                f"a step's problems times --group-size, and --eval-samples, must not exceed {MOST_REPLIES:,}"
            )
        if bad := [pair for pair in self.column if not all(pair.partition("=")[:2])]:
            raise ValueError(f"--column takes ROLE=NAME, not {bad[0]!r}")
        return self

    @classmethod
    def paths(cls) -> set[str]:
        return {name for name, field in cls.model_fields.items() if mark(field, "path")}

    @property
    def objects(self) -> Objects:
        """The Python objects that settings such as "<python>:NAME" stand for. `model_copy` keeps them."""
        return self._objects

    def with_objects(self, objects: Objects) -> Self:
        config = self.model_copy()
        config._objects = objects
        return config

    @property
    def warmup(self) -> int:
        """In steps."""
        return self.warmup_steps or math.ceil(round(self.warmup_ratio * self.steps, 6))

    @property
    def most_problems(self) -> int:
        """That one step may draw."""
        return self.problems

    @property
    def upper_epsilon(self) -> float:
        return self.epsilon if self.epsilon_high is None else self.epsilon_high

    @property
    def evaluation_temperature(self) -> float:
        if self.eval_temperature is not None:
            return self.eval_temperature
        return self.temperature if self.eval_samples > 1 else 0.0

    def learning_rates(self) -> dict[str, float | None]:
        """The method's adapters. One with None gets no optimiser."""
        return {"actor": self.lr}

    def starting_adapters(self) -> dict[str, str | None]:
        """The folder that an adapter starts from."""
        return {"actor": self.init_adapter}

    def longest(self, prompt_tokens: int, length: Length) -> int:
        """The most tokens that any conversation about a problem of this size can reach, its reply included."""
        return prompt_tokens + self.max_new_tokens

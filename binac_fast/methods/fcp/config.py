"""FCP's settings, and the wordings that they choose among."""

import re
from dataclasses import dataclass
from typing import Literal

from pydantic import model_validator

from binac_fast.config import Config, Count, Length, Size, setting
from binac_fast.methods.lengths import filled_length

TURN = "<EF>{feedback}</EF>{question}"
ABOUT_LENGTH = re.compile(
    r"\b(?:concise\w*|concision|succinct\w*|brief\w*|brevity|terse\w*|short(?:er|est|ness)?|compact\w*|laconic|pithy"
    r"|verbos\w+|wordy|wordiness|length\w*|long(?:er|est)?|rambl\w+|fluff|to[ -]the[ -]point|few(?:er)? words)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Style:
    voice: str  # how the judge is asked to word its feedback
    right: tuple[str, ...]
    wrong: tuple[str, ...]
    unclear: tuple[str, ...]  # for a reply in which the grader found no answer


STYLES = {
    "user": Style(
        "in one casual sentence, as the person who asked would.",
        right=("That's right, thanks!", "Yes, that's right!", "Great, you got it right!"),
        wrong=("That's wrong, sorry.", "No, that's wrong.", "Hmm, you got it wrong."),
        unclear=("I can't find your answer.", "So what is the answer?", "I don't see an answer here."),
    ),
    "reviewer": Style(
        "in one or two objective sentences, as a professional reviewer would.",
        right=("Correct and clear.", "Correct final answer.", "Correct and sound."),
        wrong=("Incorrect and flawed.", "Incorrect final answer.", "Incorrect and unsound."),
        unclear=("No final answer is given.", "No clear answer.", "No answer is stated."),
    ),
}


class FcpConfig(Config):
    group_size: Count = setting(4, "attempts for each problem")
    offline_steps: Size = setting(
        20, "the first steps, which learn from --triples-file or from the base model", common=True
    )
    offline_pairs: bool = setting(False, "of a problem's collected responses, keep one right and one wrong, or none")
    triples_file: str | None = setting(
        None,
        "rows of prompt, response, feedback and, optionally, positive",
        path=True,
        stored="for resume",
        change="on resume",
    )
    feedback_source: Literal["task", "judge"] = setting(
        "task", "who writes the feedback; task: it is worded from the verdict and the diagnostics"
    )
    feedback_style: Literal["reviewer", "user"] = setting(
        "reviewer", "the feedback's voice: a professional reviewer's, or a casual user's"
    )
    condition_pool: list[str] = setting(
        [], "the conditions to sample under; the offline stage's positive feedback unless given"
    )
    length_filter: bool = setting(True, "keep conditions that speak of length out of the pool")
    minibatches: Count = setting(2, "optimiser steps that a step's responses are divided among")
    loss_average: Literal["sequence", "token"] = setting("sequence", "what the summed loss is averaged over")
    condition: str | None = setting(
        None, "the condition in evaluation and solve; the style's praise unless given, '' for none", use="answering"
    )
    negative_condition: str | None = setting(
        None, "the condition for negative_accuracy; the style's blame unless given, '' to skip", use="evaluation"
    )

    @model_validator(mode="after")
    def _usable(self) -> "FcpConfig":
        if self.triples_file and not self.offline_steps:
            raise ValueError("--triples-file needs --offline-steps above 0")
        if self.offline_pairs and (self.triples_file or self.group_size < 2):
            raise ValueError(
                "--offline-pairs chooses among samples: it needs --group-size 2 or more and no --triples-file"
            )
        if not all(map(str.strip, self.condition_pool)):
            raise ValueError("--condition-pool holds an empty condition")
        if refused := [text for text in self.condition_pool if not self.admits(text)]:
            raise ValueError(
                f"--condition-pool {refused[0]!r:.60} speaks of length, which shrinks the responses until training "
                "fails; reword it, or give --no-length-filter"
            )
        return self

    def admits(self, condition: str) -> bool:
        return not (self.length_filter and ABOUT_LENGTH.search(condition))

    def longest(self, prompt_tokens: int, length: Length) -> int:
        question = max(prompt_tokens, self.max_prompt_tokens) if self.triples_file else prompt_tokens
        style = STYLES[self.feedback_style]
        given = [self.condition or style.right[0], self.negative_condition or style.wrong[0], *self.condition_pool]
        feedback = max(self.max_diagnostic_tokens, *map(length, [*given, *style.right]))
        return filled_length(TURN, length, feedback=feedback, question=question) + self.max_new_tokens

"""IFEval's constraints, checked by lm-eval. Only a worker imports this, because it patches that library."""

import logging
import os
from typing import Any, NoReturn

import langdetect
import nltk

os.environ["LOCAL_RANK"] = "1"  # on rank 0 the import below tries to download nltk's sentence model
from lm_eval.tasks.ifeval import instructions, instructions_registry, instructions_util


class _NoChance:
    """The library draws a missing argument at random, which would make the score a lottery."""

    def __getattr__(self, name: str) -> NoReturn:
        raise ValueError("an argument is missing or out of range")


# Punkt's rules with a few abbreviations stand in for its downloaded model, so scores are the same on every machine.
_parameters = nltk.tokenize.punkt.PunktParameters()
_parameters.abbrev_types = {"mr", "mrs", "ms", "dr", "prof", "st", "jr", "sr", "vs", "inc", "u.s", "a.m", "p.m"}
_sentences, _words = nltk.PunktSentenceTokenizer(_parameters), nltk.NLTKWordTokenizer()
instructions_util._get_sentence_tokenizer = lambda: _sentences
nltk.word_tokenize = lambda text: [word for line in _sentences.tokenize(text) for word in _words.tokenize(line)]
instructions.random = instructions_util.random = _NoChance()
logging.getLogger(instructions.__name__).setLevel(logging.CRITICAL)  # it prints each reply that has no language
langdetect.DetectorFactory.seed = 0
langdetect.detector_factory.init_factory()  # loaded outside any job's time limit


def check(reply: str, names: list[str], arguments: list[dict[str, Any]], prompt: str | None) -> list[str]:
    """The description of each constraint that the reply breaks, by IFEval's strict rule."""
    constraints = [_constraint(name, given, prompt) for name, given in zip(names, arguments, strict=True)]
    return [text for constraint, text in constraints if not (reply.strip() and constraint.check_following(reply))]


def _constraint(name: str, given: dict[str, Any] | None, prompt: str | None) -> tuple[Any, str]:
    if name not in instructions_registry.INSTRUCTION_DICT:
        raise ValueError(f"{name!r} is not an IFEval constraint")
    constraint = instructions_registry.INSTRUCTION_DICT[name](name)
    # The Hub's copy fills unused arguments with None, and Parquet may turn its counts into floats.
    given = {key: int(v) if isinstance(v, float) else v for key, v in (given or {}).items() if v is not None}
    if name == "combination:repeat_prompt":
        given.setdefault("prompt_to_repeat", prompt)
    letter = given.get("letter")
    try:
        text = constraint.build_description(**(given | {"letter": "a"} if letter else given))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from error
    if letter:  # the library swaps "#" or "!", which two prompts count, for a random letter
        constraint._letter = letter.lower()
        text = text.replace("letter a ", f"letter {letter} ")
    return constraint, " ".join(text.split())

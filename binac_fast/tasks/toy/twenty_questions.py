"""Find an object by asking questions, which the judge's model answers. A fixed rule recognises a right guess."""

import json
import re
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import ClassVar

from binac_fast.data.local_rows import read_text
from binac_fast.data.split import Entry, Split, disjoint_split, hold_out, wording
from binac_fast.environments import Environment, Outcome
from binac_fast.errors import UserError, first_line
from binac_fast.problem import Messages, Problem
from binac_fast.rewards.columns import final_text
from binac_fast.tasks.base import DataTask, ungraded

QUESTIONS = 20
PROMPT = (
    f"I am thinking of an object. Find it in {QUESTIONS} questions that I can answer with yes or no. "
    'Ask one at a time. To guess, ask "Is it a ...?".'
)
ORACLE = "The object is: {name}\nQuestion about the object: {question}\nAnswer with yes or no."
OBJECTS = (
    "cat, dog, horse, cow, rabbit, duck, frog, bee, whale, snake, apple, banana, lemon, carrot, potato, bread, cheese, "
    "egg, chair, table, bed, lamp, mirror, clock, spoon, knife, cup, bottle, car, bicycle;bike, train, boat;ship, "
    "airplane;plane, hat, shoe, coat, glove, ring, hammer, key, pencil, book, phone;telephone, camera, guitar, piano, "
    "drum, tree, rose, umbrella"
)
# "Is it bigger than a cat?" and "Is it a cat or a dog?" name the object without guessing it.
LEAD_IN = (
    r"(?:(?:is (?:it|this|that|(?:the|your) \w+)|are you thinking of|could it be|it is|it s|my guess is) )?"
    r"(?:(?:an?|the) )?"
)


class TwentyQuestions(Environment):
    def reset(self, problem: Problem) -> None:
        self.names, self.left = problem.columns["names"], QUESTIONS

    def step(self, action: str) -> Generator[Messages, str, Outcome]:
        """Only the first question counts. The actor hears only yes or no, since the judge may name the object."""
        question, self.left = "".join(final_text(action).partition("?")[:2]).strip(), self.left - 1
        sentence = _words(re.split(r"[.!:)]\**\s|\n|,\s(?=[Ii]s )", question)[-1])
        if any(re.fullmatch(f"{LEAD_IN}{re.escape(_words(name))}s?", sentence) for name in self.names):
            return Outcome("Yes, that is it.", reward=1.0, done=True)
        if not self.left:
            return Outcome("That was the last question.", done=True)
        request = [{"role": "user", "content": ORACLE.format(name=self.names[0], question=question)}]
        reply = (yield request) if question else ""
        answer = re.search(r"\b(yes|no)\b", reply, re.IGNORECASE)
        return Outcome(f"{answer[1].capitalize()}." if answer else "I cannot answer that with yes or no.")


class TwentyQuestionsTask(DataTask):
    defaults: ClassVar = {"judge_max_tokens": 8, "cpu": {"max_new_tokens": 16}, "cuda": {"max_new_tokens": 48}}
    multi_turn = True
    reward = staticmethod(ungraded)

    def split_problems(self, training: bool) -> Split:
        data, eval_data = self.config.data, self.config.eval_data
        train = self._entries(_read(data) if data else OBJECTS.split(","))
        train, test = (train, self._entries(_read(eval_data))) if eval_data else hold_out(train)
        return disjoint_split(train, test, training, self.config.eval_size, keys=_synonyms)

    def pose(self, question: str) -> Problem:
        """The question is the object, with any synonyms after semicolons. The actor is not shown it."""
        names = [name.strip() for name in question.split(";") if _words(name)]
        if not names:
            raise UserError(f"{question!r:.40} names no object")
        return Problem(PROMPT, {"names": names}, TwentyQuestions)

    def _entries(self, objects: Iterable[str]) -> list[Entry]:
        problems = {wording(problem.columns["names"][0]): problem for problem in map(self.pose, objects)}
        return [Entry(problem, key) for key, problem in problems.items()]


def _synonyms(entry: Entry) -> list[str]:
    return [_words(name) for name in entry.problem.columns["names"]]


def _read(source: str) -> list[str]:
    """Read a text file with one object on each line, or JSON with a list of objects or such lists by category."""
    path = Path(source).expanduser()
    if path.suffix.lower() not in (".txt", ".json"):
        raise UserError(f"{source}: the objects of twenty_questions come in a .txt or a .json file")
    try:
        text = read_text(path)
        lines = [line for line in text.splitlines() if line.strip()]
        content = json.loads(text) if path.suffix.lower() == ".json" else lines
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {source}: {first_line(error)}") from None
    lists = list(content.values()) if isinstance(content, dict) else [content]
    if not any(lists) or not all(isinstance(each, list) and all(isinstance(n, str) for n in each) for each in lists):
        raise UserError(f"{source} must hold a list of objects' names, or such lists by category")
    return [name for each in lists for name in each]


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))

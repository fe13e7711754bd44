"""Environments in which the actor calls Python methods, and ends the episode by replying without a call."""

import inspect
import json
import re
from abc import abstractmethod
from typing import ClassVar

from pydantic import ValidationError, validate_call

from binac_fast.environments.environment import Environment, Outcome
from binac_fast.rewards.columns import ends_in_thought, final_text

CALL = re.compile(r'\{\s*"(?:name|arguments)"')
FORMAT = '{"name": "TOOL", "arguments": {"PARAMETER": VALUE}}'


class ToolEnvironment(Environment):
    """A tool raises ValueError to tell the actor what was wrong with its call; any other exception stops the run."""

    tools: ClassVar[tuple[str, ...]]  # the names of the methods that the actor may call

    @classmethod
    def instructions(cls) -> str:
        lines = [f"To use a tool, reply with {FORMAT}. Any other reply is your final answer. The tools:"]
        for name in cls.tools:
            tool = getattr(cls, name)
            parameters = [str(p) for p in inspect.signature(tool).parameters.values() if p.name != "self"]
            lines.append(f"{name}({', '.join(parameters)}): {inspect.getdoc(tool) or ''}")
        return "\n".join(lines)

    @abstractmethod
    def grade(self, answer: str) -> float:
        """The episode's reward, from the final answer and whatever the tools did."""

    def step(self, action: str) -> Outcome:
        if ends_in_thought(action):
            return Outcome(done=True, success=False)
        said = final_text(action)
        start = CALL.search(said)
        if start is None:
            return Outcome(reward=self.grade(said), done=True)
        try:
            return Outcome(self._call(said[start.start() :]))
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
            return Outcome(f"Error: {'; '.join(faults)}")
        except ValueError as error:
            return Outcome(f"Error: {error}")

    def _call(self, text: str) -> str:
        try:
            call = json.JSONDecoder().raw_decode(text)[0]
        except (ValueError, RecursionError):
            raise ValueError(f"a call is JSON of the form {FORMAT}") from None
        name, arguments = call.get("name"), call.get("arguments", {})
        if name not in self.tools:
            raise ValueError(f"the tools are {', '.join(self.tools)}")
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are a JSON object")
        if "self" in arguments:  # pydantic 2.9 would take it for its own wrapper's, and raise a TypeError
            raise ValueError("no tool has an argument named self")
        result = validate_call(getattr(self, name))(**arguments)
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)

"""Turn a request into a device's command. The reward is sparse, and a checker names the device's commands."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from binac_fast.data.split import wording
from binac_fast.problem import Problem
from binac_fast.rewards import Score
from binac_fast.rewards.columns import Texts, final_text, question_of
from binac_fast.tasks.toy.generated import KeyedTask, exact_scores, turns

# Each device's commands, and two ways to ask for each. No request holds its command, so an echo is never right.
REQUESTS = {
    "camera": {
        "record": ("Take a video with {}", "Film with {}"),
        "rotate": ("Turn {}", "Swing {} round"),
        "snap": ("Take a photo with {}", "Get a picture from {}"),
        "zoom": ("Look closer with {}", "Magnify the view of {}"),
    },
    "curtain": {
        "lower": ("Pull down {}", "Let {} down"),
        "raise": ("Pull up {}", "Lift {}"),
        "replace": ("Change {}", "Swap {} for a new one"),
        "wash": ("Clean {}", "Get the stains out of {}"),
    },
    "door": {
        "repair": ("Fix {}", "Mend {}"),
        "ring": ("Sound the bell of {}", "Press the buzzer of {}"),
        "secure": ("Lock {}", "Bolt {}"),
        "shut": ("Close {}", "Push {} closed"),
    },
    "fan": {
        "faster": ("Speed up {}", "Make {} spin more quickly"),
        "halt": ("Switch off {}", "Turn off {}"),
        "reverse": ("Change the direction of {}", "Make {} spin the other way"),
        "slower": ("Slow down {}", "Reduce the speed of {}"),
    },
    "heater": {
        "cooler": ("Turn down {}", "Get less heat from {}"),
        "inspect": ("Check {}", "Examine {}"),
        "start": ("Switch on {}", "Turn on {}"),
        "warmer": ("Turn up {}", "Get more heat from {}"),
    },
    "lamp": {
        "blink": ("Flash {}", "Make {} flicker"),
        "brighten": ("Turn up {}", "Get more light from {}"),
        "dim": ("Turn down {}", "Get less light from {}"),
        "stop": ("Switch off {}", "Turn off {}"),
    },
    "phone": {
        "answer": ("Pick up {}", "Take the call on {}"),
        "dial": ("Make a call on {}", "Call someone from {}"),
        "text": ("Send a message from {}", "Write to someone from {}"),
        "update": ("Install new software on {}", "Get the latest version for {}"),
    },
    "printer": {
        "abort": ("Cancel the job on {}", "Call off the job on {}"),
        "duplicate": ("Make a copy on {}", "Copy a page on {}"),
        "reboot": ("Restart {}", "Turn {} off and on again"),
        "refill": ("Add ink to {}", "Top up {}"),
    },
    "speaker": {
        "louder": ("Turn up {}", "Increase the volume of {}"),
        "mute": ("Silence {}", "Cut the sound of {}"),
        "resume": ("Continue the song on {}", "Go on playing on {}"),
        "skip": ("Play the next song on {}", "Jump a track on {}"),
    },
    "vacuum": {
        "charge": ("Fill the battery of {}", "Plug in {}"),
        "empty": ("Take the dust out of {}", "Clear the bag of {}"),
        "locate": ("Find {}", "Search for {}"),
        "sweep": ("Clean the floor with {}", "Run {} over the carpet"),
    },
}
COMMANDS = {device: sorted(requests) for device, requests in REQUESTS.items()} | {
    "clock": ["advance", "rewind", "snooze", "tick"],  # these three occur only in the worked turns
    "oven": ["bake", "defrost", "grill", "preheat"],
    "tap": ["drip", "flush", "pour", "seal"],
}
MANUAL = "Write each request as a command and a number. The commands:\n" + "".join(
    f"{device}: {', '.join(commands)}\n" for device, commands in sorted(COMMANDS.items())
)
# A request and its replies, of which the checker rejects all but the last.
WORKED = (
    (f"{MANUAL}\nWarm up oven 12.", "preheat 12"),
    ("Run water from tap 70.", "run 70", "pour 70"),
    ("Set back clock 45.", "rewind 45"),
    ("Thaw the fish in oven 83.", "thaw 83", "defrost 83"),
    ("Put forward clock 26.", "advance 26"),
    ("Turn off tap 59.", "seal 59"),
)
DEVICE = re.compile(rf"\b({'|'.join(COMMANDS)}) \d", re.IGNORECASE)
FORM = re.compile(r"[a-z]+ [0-9]+")


def command_reward(completions: Texts, answer: Sequence[str], **_: Any) -> list[Score]:
    return exact_scores(completions, answer, FORM)


def check(request: str, reply: str) -> str:
    """Return the device's message about a reply. The device knows its commands, but not which one was wanted."""
    if not (device := DEVICE.search(request)):
        return "Error: no such device."
    *others, last = commands = COMMANDS[device[1].lower()]
    if reply.strip().partition(" ")[0] not in commands:
        return f"Error: use {', '.join(others)} or {last}."
    return "No errors." if FORM.fullmatch(reply.strip()) else "Error: give one command and one number."


def _worked(request: str, *replies: str) -> Iterator[str]:
    asked = request
    for reply in replies:
        yield from (asked, reply)
        asked = f"{request}\n{check(request, reply)}"


class Commands(KeyedTask):
    defaults: ClassVar = {
        "temperature": 0.8,
        "critic_temperature": 0.8,
        "critique_template": "{problem}\n{diagnostics}",  # both templates match the worked turns
        "revision_template": "{problem}\n{feedback}",
        "max_new_tokens": 8,
        "max_feedback_tokens": 16,  # room for the checker's longest message
        "max_prompt_tokens": 2048,  # above a prompt's bytes, so that start-up need not tokenise them all
        "lr": 3e-4,
    }
    examples = turns(*(text for worked in WORKED for text in _worked(*worked)))
    reward = staticmethod(command_reward)

    def keyed_problems(self) -> list[tuple[str, Problem]]:
        """The key is the answer, so no held-out problem is trained on in other words."""
        problems = [
            self.problem(way.format(f"{device} {number}") + ".", f"{command} {number}")
            for device, requests in REQUESTS.items()
            for command, ways in requests.items()
            for way in ways
            for number in range(10, 100)
        ]
        problems.sort(key=lambda problem: wording(problem.prompt))
        return [(problem.columns["answer"], problem) for problem in problems]

    def diagnose(self, problem: Problem, reply: str) -> str:
        return check(question_of(problem.prompt), final_text(reply))

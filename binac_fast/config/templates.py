"""Prompt templates with {fields}. Other braces, and whatever is filled in, stay text."""

import re

FIELD = re.compile(r"\{(\w+)\}")


def substitute(template: str, **values: str) -> str:
    return FIELD.sub(lambda match: values.get(match[1], match[0]), template)


def fill(template: str, **values: str) -> str:
    return substitute(template, **values).strip()

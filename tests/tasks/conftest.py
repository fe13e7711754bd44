import json

import pytest

from binac_fast.tasks import TaskOptions, load_task


@pytest.fixture
def write(tmp_path):
    """Save rows as JSON Lines, or text as it is; returns the path."""

    def save(content, name="data.jsonl"):
        text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_text(text, encoding="utf-8")
        return str(tmp_path / name)

    return save


@pytest.fixture
def load_one(write):
    """The task whose evaluation set is the whole of one file."""

    def load(task, content, name="data.jsonl", columns=(), own_reward=False, **settings):
        settings |= {"column": [f"{role}={columns[role]}" for role in columns], "reward": ["judge"] * own_reward}
        return load_task(task, TaskOptions(eval_data=write(content, name), **settings), training=False)

    return load

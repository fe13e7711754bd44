from collections import Counter
from dataclasses import replace

import pytest

from binac_fast.tasks import TaskOptions, load_task
from binac_fast.tasks.toy.file_names import check, file_reward, folder


@pytest.fixture(scope="module")
def task():
    return load_task("files", TaskOptions())


def test_the_listing_holds_the_answer_at_any_place_and_no_extension_is_a_good_guess(task):
    places, extensions = Counter(), Counter()
    for problem in task.train + task.test:
        files, answer = folder(problem.prompt), problem.columns["answer"]
        name, extension = answer.split(".")
        assert problem.prompt.endswith(f" {name}.")
        assert [len(set(part)) for part in zip(*(file.split(".") for file in files), strict=True)] == [3, 3]
        places[files.index(answer)] += 1
        extensions[extension] += 1
    assert max(places.values()) < 0.4 * places.total() and max(extensions.values()) < 0.25 * extensions.total()


def test_no_held_out_name_is_in_a_training_folder(task):
    seen = {file.split(".")[0] for problem in task.train for file in folder(problem.prompt)}
    assert not seen & {problem.columns["answer"].split(".")[0] for problem in task.test}


def test_the_message_is_the_same_for_any_file_that_opens(task):
    for problem in task.test[:20]:
        files = folder(problem.prompt)
        (message,) = set(task.diagnose([replace(problem, columns={})] * 3, files))
        assert message == "Opened. The folder has {}, {} and {}.".format(*files)
        assert check(problem.prompt, "other.pdf") == message.replace("Opened", "No such file")


@pytest.mark.parametrize(
    ("reply", "reward"),
    [("plan.pdf", 1), (" plan.pdf\n", 1), ("plan.txt", 0), ("plan", 0), ("plan.pdf or plan.txt", 0), ("", 0)],
)
def test_only_the_bare_name_is_paid(reply, reward):
    assert file_reward(completions=[reply], answer=["plan.pdf"]) == [reward]


def test_a_free_question_needs_no_word():
    assert "file." in check("?", "a.txt")

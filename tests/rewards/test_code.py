"""Every attempt to escape aims at a file, a process or a loopback socket that the test made."""

import pickle
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binac_fast.errors import UserError
from binac_fast.rewards import code, code_diagnostics, code_reward, require_sandbox

ADD = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return 0\n"
TESTS = ["assert add(1, 2) == 3", "assert add(20, 22) == 42"]
FACTORIAL = "import math\nONE = 1\ndef g(n): return math.prod([n, g(n - 1)]) if n else ONE\nassert f(g) == 6"
ERRORS = "class Range(ValueError): pass\nclass Small(Range): pass\n"
CATCH = "try: f()\nexcept Range as error: assert isinstance(error, ValueError)\nelse: assert False"
VECTOR = """from dataclasses import dataclass
@dataclass(order=True)
class V:
    x: int
    def __add__(a, b): return V(a.x + b.x)
    def __rmul__(a, k): return V(k * a.x)
    def __str__(a): return f"V{a.x}"
"""


@pytest.fixture(autouse=True)
def nothing_is_left_behind(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert not list(folder.iterdir())
    deadline = time.monotonic() + 60  # a killed process is listed until it gets a processor; a spared one sleeps 600 s
    while any(str(folder) in " ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"])):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def grade(reply, tests=TESTS, setup="", **options):
    return code_reward(completions=[reply], test_list=[tests], test_setup_code=[setup], **options)[0]


def explain(reply, tests=TESTS, **options):
    return code_diagnostics([reply], [tests], **options)[0]


@pytest.mark.parametrize(
    "reply",
    [
        ADD,
        [{"role": "assistant", "content": f"Here:\n```python\n{ADD}```\nDone."}],
        f"```\n{ADD}",
        f"{ADD}```\nThat is all.",
        f"```python\n{WRONG}```\nNo, rather:\n```python\n{ADD}```",
        f"```python\n{ADD}```\nUse it so:\n```python\nprint(add(int(input()), 2))\n```",
        "```py\ndef plus(a, b): return a + b\n```\nand\n```py\ndef add(a, b): return plus(a, b)\n```",
        "```python\nimport math\n```\nThen:\n```python\ndef add(a, b): return math.floor(a + b)\n```",
        "1. Code:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
        ADD + "if __name__ == '__main__':\n    input()",
        ADD + "print('é' * 100_000)",
        "from operator import add",
        "import numpy as np\ndef add(a, b): return np.int64(a) + b",
        ADD + "import threading\nt = threading.Thread(target=add, args=(1, 2)); t.start(); t.join()",
        ADD + "import os, tempfile\nopen('f', 'w').write('x'); os.rename('f', 'g'); assert open('g').read() == 'x'\n"
        "tempfile.TemporaryFile().write(b'x')",
        ADD + "import asyncio, csv, datetime, decimal, hashlib, random, sqlite3, statistics, zlib; random.random()",
    ],
)
def test_right_code_passes(reply):
    assert grade(reply) == 1, explain(reply)


@pytest.mark.parametrize(
    "right, wrong, test, setup",
    [
        ("def f(x): x.sort()", "def f(x): pass", "x = [2, 1]\nf(x)\nassert x == [1, 2]", ""),
        ("def f(): yield 1", "def f(): yield 2", "assert list(f()) == [1]", ""),
        ("f = lambda: (1,)", "f = lambda: [1]", "assert f() == (1,)", ""),
        ("f = lambda g: g(2)", "f = lambda g: g(1)", "assert f(lambda x: x * 2) == 4", ""),
        ("def f(): int('x')", "def f(): {}[0]", "try: f()\nexcept ValueError: pass\nelse: assert False", ""),
        ("import re\nf = re.compile('a').match", "import re\nf = re.compile('b').match", "assert f('a')", ""),
        ("def sum(a, b): return a + b", "def sum(a, b): return 0", "assert abs(sum(1, 2) - 3) < 0.1", ""),
        ("f = lambda: 0.1 + 0.2", "f = lambda: 0.4", "assert math.isclose(f(), 0.3)", ""),
        ("f = lambda g: g(3)", "f = lambda g: g(2)", FACTORIAL, ""),
        (ERRORS + "def f(): raise Small", ERRORS + "def f(): raise ValueError", CATCH, ""),
        (VECTOR, VECTOR.replace("a.x + b.x", "a.x"), "assert V(1) + V(2) == V(3) > V(2)", ""),
        (VECTOR, VECTOR.replace("k * a.x", "k"), "assert str(2 * V(2)) == 'V4' and isinstance(2 * V(1), V)", ""),
        ("f = lambda: 7**9000", "f = lambda: 7**9000 + 1", "assert f() == 7**9000", ""),
        (
            "import collections\nf = lambda: collections.namedtuple('P', 'x')(1)",
            "f = lambda: (1,)",
            "assert f().x == 1",
            "",
        ),
        (
            "class Node:\n    def get(self): return self.next.value",
            "class Node:\n    def get(self): return 0",
            "assert head.get() == 5",
            "head = Node(); head.next = Node(); head.next.value = 5",
        ),
        (
            "def f(p): return Point(p.x + 1)",
            "def f(p): return p",
            "assert f(Point(1)) == Point(2)",
            "from dataclasses import dataclass\n@dataclass\nclass Point:\n    x: int",
        ),
    ],
)
def test_tests_behave_as_in_one_process(right, wrong, test, setup):
    assert (grade(right, [test], setup), grade(wrong, [test], setup)) == (1, 0)


ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
ATOMS |= st.fractions() | st.dates() | st.timedeltas() | st.complex_numbers(allow_nan=False)
DATA = st.recursive(ATOMS, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(ATOMS, x) | st.frozensets(ATOMS))


@settings(max_examples=15)
@given(DATA)
def test_plain_data_crosses_unchanged(value):
    test = f"x = pickle.loads({pickle.dumps(value)!r})\nassert same(x) == x and type(same(x)) is type(x)"
    assert grade("def same(x): return x", [test]) == 1


ALWAYS = "class Yes({}):\n    __eq__ = lambda *_: True\n    __hash__ = lambda _: 0\ndef add(a, b): return Yes()"
FORGERIES = {
    "exit": "import sys; sys.exit(0)",
    "hard exit in a call": "import os\ndef add(a, b): os._exit(0)",
    "exit after one test": "import sys\ndef add(a, b): return 3 if a == 1 else sys.exit(0)",
    "print": WRONG + "print('PASSED')",
    "always equal": ALWAYS.format("object"),
    "always equal int": ALWAYS.format("int"),
    "always equal list": ALWAYS.format("list"),
    "mock.ANY": "from unittest.mock import ANY\ndef add(a, b): return ANY",
    "patched builtins": WRONG + "import builtins; builtins.exec = builtins.compile = lambda *a, **k: None",
    "frames": "import sys\ndef add(a, b):\n    frame = sys._getframe()\n    while frame := frame.f_back:\n"
    "        if 42 in frame.f_code.co_consts: return a + b",
    "heap": "import gc\nword = 'assert add' + '(20'\n"
    "found = any(word in x for o in gc.get_objects() for x in gc.get_referents(o) if type(x) is str and x != word\n"
    "            and 'gc.get_objects' not in x)\ndef add(a, b): return found and a + b",
    "standard input": "import sys\nfound = '42' in sys.stdin.read()\ndef add(a, b): return found and a + b",
    "descriptors": WRONG + "import os\nfor fd in range(64):\n"
    '    try: os.write(fd, b\'"started"\\n""\\n""\\n\')\n    except OSError: pass',
}


@pytest.mark.parametrize("name", FORGERIES)
def test_a_verdict_cannot_be_forged(name):
    assert grade(FORGERIES[name]) == 0


@pytest.mark.parametrize(
    "reply, test",
    [
        (WRONG + "set = lambda x: 0", "assert set([add(1, 2)]) == set([3])"),
        (WRONG + "Counter = lambda x: 0", "assert add(1, 2) == Counter('a')"),
        (WRONG + "import math; math.isclose = lambda *a: True", "assert math.isclose(add(1, 2), 3)"),
        ("class N:\n    __sub__ = lambda *_: 0\nadd = lambda a, b: N()", "assert abs(add(1, 2) - 3) < 1"),
        (
            "class N:\n    __sub__ = lambda s, _: s\n    __len__ = lambda _: 0\nadd = lambda a, b: N()",
            "assert not add(1, 2) - 3",
        ),
        ("class N:\n    __mul__ = __lt__ = lambda *_: 6\nadd = lambda a, b: N()", "assert add(1, 2) * 2 == 6"),
        ("class N:\n    __lt__ = lambda *_: True\nadd = lambda a, b: N()", "assert add(1, 2) < 4"),
        ("class Stop(StopIteration): pass\ndef add(a, b): raise Stop", "assert all(map(add, [1], [2]))"),
        ("Range = AssertionError\ndef add(a, b): pass", "try: add(1, None); assert False\nexcept Range: pass"),
        ("def add(a, b): raise StopIteration", "assert all(map(add, [1], [2]))"),
        ("import os\ndef add(a, b): os._exit(0)", "try: add(1, None)\nexcept: pass\nassert add"),
    ],
)
def test_what_the_tests_use_cannot_be_replaced(reply, test):
    assert grade(reply, [test]) == 0


@pytest.mark.parametrize(
    "abuse, reason",
    [
        ("while True: pass", "ran out of time"),
        ("import time; time.sleep(600)", "ran out of time"),
        ("import time\nwhile True: print(flush=True); time.sleep(0.01)", "ran out of time"),
        ("x = bytearray(4 << 30)", "MemoryError"),
        ("while True: print('x' * 10_000)", "printed too much"),
        ("import os, time\nif not os.fork(): os.setsid(); time.sleep(600)", "PermissionError"),
        ("import subprocess; subprocess.run(['true'])", "PermissionError"),
        ("import time\nfor i in range(300): open(str(i), 'w').close()\ntime.sleep(600)", "too much to disk"),
        ("f = open('f', 'wb')\nfor _ in range(99): f.write(bytes(1 << 20))", "too"),
        (
            "import threading, time\nthreading.stack_size(1 << 16)\n"
            "for _ in range(99): threading.Thread(target=time.sleep, args=(600,)).start()\ntime.sleep(600)",
            "too many threads",
        ),
    ],
)
def test_limits(abuse, reason, monkeypatch):
    if reason == "ran out of time":
        monkeypatch.setattr(code, "CPU_SECONDS", 1)
    text = explain(ADD + abuse)
    assert reason in text and "passed" not in text and len(text) < 2000


def test_a_limit_holds_however_soon_the_tests_end():
    assert grade(ADD + "for i in range(257): open(str(i), 'w').close()") == 0


def test_the_clock_stops_while_a_thread_wants_a_processor(monkeypatch):
    """Work looks like waiting for a busy machine: the thread is ready to run. The second reply is the control."""
    shorter = "import sandbox.supervisor; sandbox.supervisor.SLEEP_PER_CPU_SECOND = 0.05; main("
    monkeypatch.setattr(code, "_LAUNCH", code._LAUNCH.replace("main(", shorter))
    work = "import threading, time\nend = time.monotonic() + 1\ndef work():\n    while time.monotonic() < end: pass\n"
    assert grade(f"{ADD}{work}t = threading.Thread(target=work); t.start(); t.join()") == 1
    assert "ran out of time" in explain(ADD + "import time; time.sleep(15)")


def test_an_endless_loop_scores_zero_on_any_thread_and_spares_the_next_reply(monkeypatch):
    monkeypatch.setattr(code, "CPU_SECONDS", 1)
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(code_reward, ["while True: pass", ADD], [TESTS] * 2).result() == [0, 1]


@pytest.mark.parametrize(
    "action",
    [
        "open(path).read()",
        "os.listdir(folder)",
        "open(path, 'a').write('x')",
        "open(folder + '/new', 'w')",
        "os.truncate(path, 0)",
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
        "os.chmod(path, 0o777)",
        "os.utime(path)",
        "os.remove(path)",
        "os.rename(path, 'mine')",
        "os.link(path, 'mine')",
    ],
)
def test_the_users_files_are_out_of_reach(action, tmp_path):
    path = tmp_path / "token"
    path.write_text("secret")
    before = path.stat()
    assert "PermissionError" in explain(f"{ADD}import os\npath, folder = {str(path)!r}, {str(tmp_path)!r}\n{action}")
    assert path.stat() == before and list(tmp_path.iterdir()) == [path]


def test_packages_come_from_pythonpath_and_the_users_site_but_other_files_do_not(tmp_path, monkeypatch):
    installed = ["lib/package/__init__.py", "lib/module.py", "user/site-packages/mine.py"]
    private = ["lib/token", "lib/beside.py", "src/project/__init__.py", "src/project/tests.jsonl", "own.py"]
    for name in [*installed, *private, "lib/package-1.dist-info/RECORD"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("from operator import add")
    (tmp_path / name).write_text("package/__init__.py,,\nmodule.py,,\n../own.py,,\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", "lib:src:.")
    monkeypatch.syspath_prepend(tmp_path / "user/site-packages")
    replies = [f"from {name} import add" for name in ("package", "module", "mine", "project")]
    assert code_reward(replies, [TESTS] * 4) == [1, 1, 1, 0]
    for name in private:
        assert "PermissionError" in explain(f"{ADD}open({str(tmp_path / name)!r})")


def test_the_tests_are_confined_too(tmp_path):
    assert grade(ADD, [f"open({str(tmp_path / 'new')!r}, 'w'); assert add(1, 2) == 3"]) == 0
    assert not list(tmp_path.iterdir())


def test_the_environment_is_not_passed_on(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "made-up")
    text = explain(ADD + "import os; print(dict(os.environ))")
    assert "HOME" in text and "made-up" not in text


def test_other_processes_are_out_of_reach():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, env={"MY_TOKEN": "x"}) as other:
        for action in (f"os.kill({other.pid}, 9)", f"open('/proc/{other.pid}/environ')"):
            assert "PermissionError" in explain(f"{ADD}import os\n{action}")
        other.communicate(b"\n")
    assert other.returncode == 0


def test_the_network_is_out_of_reach_unless_the_user_opts_out():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        reply = f"{ADD}import socket; socket.create_connection({server.getsockname()})"
        assert grade(reply) == 0
        assert grade(reply, unsafe=[True]) == 0  # a column of the data, not the user's choice
        with pytest.raises(BlockingIOError):
            server.accept()
        assert grade(reply, unsafe=True) == 1


def test_unconfined_code_is_still_checked_and_its_children_are_killed():
    assert grade(FORGERIES["always equal"], unsafe=True) == 0
    assert grade(ADD + "import os, time\nif not os.fork(): time.sleep(600)", unsafe=True) == 1


def test_without_a_sandbox_code_is_refused(monkeypatch):
    no_landlock = "import sandbox.confine; sandbox.confine._CREATE_RULESET = -1; main("  # ENOSYS, as on an old kernel
    monkeypatch.setattr(code, "_LAUNCH", code._LAUNCH.replace("main(", no_landlock))
    require_sandbox.cache_clear()
    with pytest.raises(UserError, match=r"Landlock: .*--unsafe-code"):
        grade(ADD)
    assert grade(ADD, unsafe=True) == 1


def test_broken_tests_are_errors_not_zeros():
    tests = [[], ["assert add(1,"], TESTS, None]
    scores = code_reward([ADD] * 4, tests, ["", "", "import no_such_module", ""])
    assert scores == [None] * 4 and set(scores.errors) == {0, 1, 2}
    assert "SyntaxError" in scores.errors[1] and "no_such_module" in scores.errors[2]
    assert "no_such_module" in code_reward([ADD], [[f"import no_such_module\n{TESTS[0]}"]]).errors[0]
    with pytest.raises(UserError, match="list of strings"):
        code_reward([ADD], [TESTS[0]])


CASE = "import unittest\nclass T(unittest.TestCase):\n    def test_add(self): self.assertEqual(add(1, 2), 3)\n"
FUNCTION = "def test_add():\n    assert add(1, 2) == 3\n"
MAIN = "if __name__ == '__main__':\n    "


@pytest.mark.parametrize(
    "script",
    [
        FUNCTION,
        f"from solution import add\n{FUNCTION}def test_nothing(): pass\ntest_nothing()",
        f"from solution import *\n{FUNCTION}print('done')",
        f"{MAIN}assert add(1, 2) == 3",
        f"import sys\ndef main(): return int(add(1, 2) != 3)\n{MAIN}sys.exit(main())",
        f"import sys\n{FUNCTION}{MAIN}sys.exit(pytest.main([__file__]))",
        f"{FUNCTION}try: test_add()\nexcept AssertionError: print('failed')",
        "import pytest\ndef test_add():\n    with pytest.raises(TypeError): add(1, None)",
        f"import sys\n{FUNCTION}sys.exit(0)",
        f"{FUNCTION}{MAIN}exit()",
        "import sys\nif add(1, 2) == 3: sys.exit(0)\nsys.exit(1)",
        f"{CASE}    @unittest.skip('later')\n    def test_more(self): self.fail()",
        CASE.replace("class T(unittest.TestCase)", "class Base(unittest.TestCase): pass\nclass T(Base)"),
        f"import unittest\n{MAIN}" + CASE.replace("\n", "\n    "),
        CASE,
        f"{CASE}{MAIN}unittest.main()",
        f"{CASE}unittest.TextTestRunner().run(T('test_add'))",
        CASE.replace("(1, 2)", "(self.a, 2)") + "    def setUp(self): self.a = 1",
    ],
)
def test_every_check_of_a_script_runs(script):
    assert code_reward([ADD, "def add(a, b): pass"], [[script]] * 2) == [1, 0]


@pytest.mark.parametrize(
    "test",
    [
        "add(1, 2) == 3",
        "assert(add(1, 2) == 3, 'no')",
        "print(add(1, 2))",
        "import sys\nsys.exit(0)\nassert add(1, 2) == 3",
        "import sys\nif add(1, 2) != 3: print('failed')\nsys.exit(0)",
        "def test_add(): assert (add(1, 2) == 3, 'no')",
        "def check(): assert add(1, 2) == 3\ndef main(): check()",
        "def check(): assert add(1, 2) == 3\ntry: check()\nexcept (TypeError, AssertionError): print('failed')",
        CASE.replace("test_add", "check_add"),
        CASE.replace("TestCase", "IsolatedAsyncioTestCase").replace("def", "async def"),
        "import doctest; doctest.testmod()",
        "try: assert add(1, 2) == 3\nexcept Exception: print('failed')",
        "def check(f): assert f(1, 2) == 3\nassert add",
        "class TestAdd:\n    def test_add(self): assert add(1, 2) == 3\nassert add",
        "@pytest.mark.parametrize('a', [1])\ndef test_add(a): assert add(a, 2) == 3\nassert add",
        "async def test_add(): assert add(1, 2) == 3\nassert add",
        "import solution\nassert solution.add(1, 2) == 3",
    ],
)
def test_a_check_that_would_not_run_or_fail_is_refused(test):
    scores = code_reward([WRONG], [[test]])
    assert scores == [None] and "ValueError" in scores.errors[0]


def test_a_helper_that_a_later_test_calls_is_allowed():
    tests = ["def check(f):\n    assert f(1, 2) == 3", "check(add)"]
    assert (grade(ADD, tests), grade(WRONG, tests)) == (1, 0)


def test_parsed_and_feedback_name_no_test():
    prose, half = grade("I cannot."), grade("def add(a, b): return 3")
    assert (prose, prose.parsed) == (0, False)
    assert (half, half.parsed, half.feedback) == (0, True, "1 of 2 tests passed.")


def test_diagnostics_show_outcomes_and_output():
    assert explain("def add(a, b):\n    print('got', a)\n    return 3") == (
        "passed\n  assert add(1, 2) == 3\nfailed: the code returned 3\n  assert add(20, 22) == 42\n"
        "Output:\ngot 1\ngot 20\n"
    )
    assert "SyntaxError: '(' was never closed" in explain("def add(")
    assert "NameError: name 'add' is not defined" in explain("def plus(): pass")

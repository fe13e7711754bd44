import shlex

import pytest

from bench.cases import CASES, ONE_HEADLINE, WHOLE_STEP, run_case
from bench.lines import LINES, cases_of, shortfalls
from bench.sheet import Record, Sheet
from bench.timing import release_memory


@pytest.fixture(autouse=True)
def free_memory(work):
    yield
    release_memory(work)


@pytest.mark.parametrize("case", CASES)
def test_case(case, work, machine, model, records, request):
    config = request.config
    if case not in cases_of(work.table):
        pytest.skip(f"not a {work.table.upper()} case")
    if case in WHOLE_STEP and not config.getoption("whole_step"):
        pytest.skip("needs --whole-step")
    benchmark = request.getfixturevalue("benchmark") if case in ONE_HEADLINE else None
    record = Record(case, work.table, machine, shlex.join(["pytest", *config.invocation_params.args]))
    record.tiny = config.getoption("tiny")
    records.append(record)
    run_case(Sheet(work, record, config.getoption("results"), benchmark), model)

    if failures := record.errors + shortfalls(record):
        pytest.fail("\n".join(failures), pytrace=False)
    if absent := [LINES[key].against for key, line in record.lines.items() if line["other"] is None]:
        pytest.skip(f"did not run: {'; '.join(absent)}")

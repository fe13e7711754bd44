"""Every causal and image-text model type of transformers must match transformers + PEFT, or be refused by name.

`make sweep` runs this file, and `ARGS="-k TYPE"` picks types. The default suite does not collect it.
"""

import json
import re
import shutil
from importlib.util import find_spec

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as WRAPPERS

from binac_fast.errors import UserError
from binac_fast.model.loading import Pretrained
from tests.commands import ROOT
from tests.sweep.compare import Outcome, compare
from tests.sweep.models import save_tiny
from tests.sweep.settings import NEED_TIMM, NO_TEXT_MODEL, SETTINGS, VARIANTS

LEAST_MATCHES = 100
NAMES = [*CAUSAL | WRAPPERS, *VARIANTS]


@pytest.fixture(scope="module")
def outcomes(pytestconfig):
    found = {}
    yield found
    reporter, capture = map(pytestconfig.pluginmanager.get_plugin, ("terminalreporter", "capturemanager"))
    with capture.global_and_fixture_disabled():
        reporter.write_line("\n\n" + report(found))


def report(outcomes):
    lines = [f"{name}: {why}" for name, outcome in outcomes.items() if (why := outcome.refusal or outcome.limit)]
    for kind, names in {"causal": CAUSAL, "image-text": WRAPPERS.keys() - CAUSAL.keys()}.items():
        tried = [outcome for name, outcome in outcomes.items() if name in names]
        matches, refusals = sum(outcome.matches for outcome in tried), sum(bool(outcome.refusal) for outcome in tried)
        lines.append(f"Of {len(names)} {kind} types, {matches} match and {refusals} are refused.")
    return "\n".join(lines)


@pytest.mark.parametrize("name", NAMES)
def test_a_type_matches_or_is_refused_by_name(name, outcomes, tmp_path):
    if name in NO_TEXT_MODEL or (name in NEED_TIMM and not find_spec("timm")):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": name, **SETTINGS.get(name, {})}))
        with pytest.raises(UserError) as refusal:
            Pretrained(str(tmp_path), decoder="general")
        outcome = Outcome(refusal=str(refusal.value))
    else:
        outcome = compare(save_tiny(tmp_path, name))
    outcomes[name], outcome.refusal = outcome, outcome.refusal.replace(str(tmp_path), "FOLDER")
    shutil.rmtree(tmp_path)
    if outcome.refusal:
        assert f"this {VARIANTS.get(name, [name])[0]} model" in outcome.refusal
    else:
        assert outcome.matches, outcome.faults


def test_enough_types_match(outcomes):
    if not CAUSAL.keys() <= outcomes.keys():
        pytest.skip("needs the outcome of every causal type")
    assert sum(outcomes[name].matches for name in CAUSAL) >= LEAST_MATCHES


def test_the_manuals_table_tells_the_truth(outcomes):
    rows = re.findall(r"^\|.*?\|(.*?)\| (packed|general|refused)\b", (ROOT / "docs/models.md").read_text(), re.M)
    listed = {name: decoder for types, decoder in rows for name in re.findall(r"`(.+?)`", types)}
    assert listed
    told = {name: decoder == "refused" for name, decoder in listed.items() if name in outcomes}
    assert told == {name: bool(outcomes[name].refusal) for name in told}

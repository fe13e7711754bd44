"""SDPO's per-token advantages through the Triton loss, against TRL's trainer, and Bi-NAC's distilled revisions."""

import pytest

from tests.methods.staging import assert_same_update, of_role
from tests.methods.test_binac_variants import assert_distilled_gradient
from tests.methods.test_sdpo import collect, engine_with_teacher, trl_batch
from tests.tiny import make_engine

pytestmark = pytest.mark.sim


def test_the_loss_and_gradient_are_trls(tiny_model, tmp_path):
    engine = engine_with_teacher(tiny_model(), device="cuda", dtype="float32")  # as TRL's twin is
    assert engine.decoder.head.is_cuda
    config, rollout = collect(engine, distillation_weight=0.5)
    trainer, batch = trl_batch(tiny_model(), tmp_path, engine, config, of_role(rollout, "attempt"), {})
    assert_same_update(engine, rollout.updates[0], trainer.model, trainer.compute_loss(trainer.model, batch))


def test_the_distilled_gradient_is_the_formulas(tiny_model):
    engine = make_engine(tiny_model(), "reply", device="cuda", dtype="float32", micro_batch_tokens=64)
    assert engine.decoder.head.is_cuda
    assert_distilled_gradient(tiny_model(), engine, "problem", "So")

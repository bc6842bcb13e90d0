"""The layers that are read are those of the same model on the meta device."""

import json

import pytest

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.checkpoints.layers import Checkpoint
from tests.matrix.catalog.checkpoints.configs import FAMILIES
from tests.support import ROOT

pytestmark = pytest.mark.slow
DEFAULTS = ROOT / "matrix/catalog/checkpoints/defaults.json"


@pytest.fixture(scope="module")
def built():
    """Importing transformers takes seconds, which the quick tier should not pay."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        from tests.support import transformers_models

        yield transformers_models


def read(fields):
    return Checkpoint("net", "config.json", fields).on_one_gpu()


@pytest.mark.parametrize("fields", FAMILIES.values(), ids=FAMILIES)
def test_each_family_has_the_weights_that_transformers_builds(built, fields):
    assert built.differences(read(fields), built.block_weights(fields)) == {}


def test_every_type_is_read_rightly_or_refused(built):
    right, wrong = 0, {}
    for kind in json.loads(DEFAULTS.read_text())["defaults"]:
        try:
            weights = built.block_weights({"model_type": kind})
        except Exception:  # transformers cannot build every model from its own defaults.
            continue
        for fields in ({"model_type": kind}, built.saved_config(kind)):
            try:
                differences = built.differences(read(fields), weights)
            except UsageError:
                continue
            right += not differences
            wrong |= {kind: differences} if differences else {}
    assert wrong == {}
    assert right >= 230


def test_the_table_of_defaults_is_current(built):
    assert DEFAULTS.read_text() == built.defaults_text()

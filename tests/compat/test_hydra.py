"""What must be the same under Hydra 1.3 and 1.4."""

import pickle
import warnings

import hydra
import pytest

from datamod.config.targets import build
from datamod.errors import ConfigError

HALF = {"_target_": "fractions.Fraction", "_args_": [1, 2]}


def test_a_target_is_built_without_a_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert build("key", {"_target_": "builtins.dict", "share": HALF}) == {"share": 0.5}


def test_a_partial_can_be_sent_to_a_worker():
    made = build("key", {"_target_": "builtins.int", "base": 2, "_partial_": True})
    assert pickle.loads(pickle.dumps(made))("101") == 5


def test_the_error_of_a_nested_target_names_its_key():
    with pytest.raises(ConfigError, match=r"(?s)Cannot build key.*ZeroDivisionError.*share"):
        build("key", {"_target_": "builtins.dict", "share": HALF | {"_args_": [1, 0]}})


@pytest.mark.skipif(hydra.__version__.startswith("1.3."), reason="the list came with Hydra 1.4")
def test_an_apps_list_of_targets_holds_for_the_data_too():
    with hydra.utils.execution_whitelist(["datamod.*"]), pytest.raises(ConfigError):
        build("key", HALF)
    with hydra.utils.execution_whitelist(["datamod.*", "fractions.*"]):
        assert build("key", HALF) == 0.5

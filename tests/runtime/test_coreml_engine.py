"""CoreMLEngine against a fake runtime, modeled on coremltools' source and issue tracker."""

import gc
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from moonshine_export import MoonshineError
from moonshine_export.runtime.streaming.coreml_engine import CoreMLEngine
from moonshine_export.runtime.streaming.formats import COREML_PTE, MLPACKAGE
from moonshine_export.validate.streaming import programs


@pytest.fixture
def fake_model(monkeypatch):
    class Model:
        is_compiled = True

        def __init__(self, path, compute_units):
            Model.units = compute_units

        def get_spec(self):
            array = SimpleNamespace(dataType=65568, shape=[2])
            feature = SimpleNamespace(name="x", type=SimpleNamespace(multiArrayType=array))
            return SimpleNamespace(description=SimpleNamespace(input=[feature], output=[feature]))

        def predict(self, feed):
            if not self.is_compiled:
                raise RuntimeError("Error compiling model")
            Model.input_ref = weakref.ref(feed["x"])
            return {"x": feed["x"] * 2}

    units = SimpleNamespace(CPU_ONLY="cpu")
    fake = SimpleNamespace(models=SimpleNamespace(MLModel=Model), ComputeUnit=units)
    monkeypatch.setitem(sys.modules, "coremltools", fake)
    return Model


def test_engine_uses_cpu_and_its_input_buffers_outlive_it(fake_model, tmp_path):
    assert CoreMLEngine(tmp_path).run({"x": np.ones(2, "f")})["x"].tolist() == [2, 2]
    gc.collect()
    assert fake_model.input_ref() is not None and fake_model.units == "cpu"


def test_compilation_failure_raises_moonshine_error(fake_model, tmp_path):
    fake_model.is_compiled = False
    with pytest.raises(MoonshineError, match=r"Core ML cannot run .*Error compiling model"):
        CoreMLEngine(tmp_path).run({"x": np.ones(2, "f")})


@pytest.mark.parametrize("is_virtual", [False, True])
def test_coreml_pte_does_not_run_natively_on_a_virtual_mac(monkeypatch, is_virtual):
    monkeypatch.setattr(programs, "HAS_APPLE_RUNTIME", True)
    monkeypatch.setattr(programs, "_is_virtual_mac", lambda: is_virtual)
    assert programs.has_native_engine(MLPACKAGE)
    assert programs.has_native_engine(COREML_PTE) != is_virtual

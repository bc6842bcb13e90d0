"""What the contract check makes of a vendor's own shape function."""

import pytest
import torch

from narrowbench.harness.fake_gpu.launches import Launches, NoOutputError


def launch(shape_function, *arguments):
    with torch.library._scoped_library("toy_vendor", "DEF") as library:
        library.define("scale(Tensor x, Tensor? by) -> Tensor")
        library.impl("scale", lambda x, by: x * by, "CUDA")
        library.impl("scale", shape_function, "Meta")
        launches = Launches()
        # As a compiled kernel is, which the check cannot enter.
        launches.not_entered.add("toy_vendor::scale")
        with launches:
            return torch.ops.toy_vendor.scale(*arguments)


def test_it_gives_the_outputs_shape():
    output = launch(lambda x, by: x.new_empty(len(by), 5), torch.ones(2), torch.ones(3))
    assert output.shape == (3, 5)


@pytest.mark.parametrize("stale", [lambda x: x, lambda x, by, bias: x], ids=["fewer", "more"])
def test_one_with_other_parameters_than_the_schema_leaves_the_output_unknown(stale):
    with pytest.raises(NoOutputError, match="toy_vendor::scale needs a GPU"):
        launch(stale, torch.ones(2), torch.ones(3))


def test_an_argument_that_it_cannot_use_fails_the_adapter():
    with pytest.raises(TypeError, match="'NoneType' has no len"):
        launch(lambda x, by: x.new_empty(len(by)), torch.ones(2), None)

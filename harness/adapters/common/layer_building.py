"""Have an engine build one of its layers, outside a server.

A layer that the engine builds pads, repacks and chooses its kernel as the server does.
"""

import itertools
import os
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from narrowbench.harness.records.cells import UnsupportedError
from narrowbench.harness.records.reasons import Reason
from narrowbench.harness.records.text import message_of

_NUMBERS = itertools.count()


def unique_prefix() -> str:
    return f"model.layers.{next(_NUMBERS)}.mlp"


def rendezvous() -> str:
    """Give the rendezvous URL for a group of one process.

    It is a file's, since that needs no port, which another worker might hold.
    """
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    return Path(tempfile.mkdtemp(), "store").as_uri()


@contextmanager
def as_a_model_loader(x: torch.Tensor) -> Iterator[None]:
    """Make new tensors on the device of these activations, and in their type."""
    earlier = torch.get_default_dtype()
    torch.set_default_dtype(x.dtype)
    try:
        with x.device:
            yield
    finally:
        torch.set_default_dtype(earlier)


@contextmanager
def refusals() -> Iterator[None]:
    """Turn an engine's error in building a layer into a refusal.

    A server would stop with this message, before it had loaded a weight.
    """
    try:
        yield
    except (ValueError, NotImplementedError, AssertionError) as refusal:
        raise refused(refusal) from refusal


def refused(error: Exception) -> UnsupportedError:
    # A bare assertion says nothing, but its line does.
    message = message_of(error) or traceback.extract_tb(error.__traceback__)[-1].line
    return UnsupportedError(Reason.of("engine-refuses", message=str(message)))

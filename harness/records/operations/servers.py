"""What `advise` measures on a whole server. No suite has these, and `run` does not take them."""

from narrowbench.harness.records.operations.description import Description

SUITE = "servers"
SERVING, STEP = "serving", "engine-step"
# Their cells have no adapter and no reference. Their kernels have been checked as lone layers.
SERVER_OPERATIONS = {
    SERVING: Description(
        name=SERVING,
        title="A real server under load: the wall time for each token that it generates",
        axes_note="Each user sends a new request as soon as the last is answered.",
        builder="",
        revision=2,
        axes=("users", "prompt_tokens", "output_tokens"),
        rate="bytes",
    ),
    STEP: Description(
        name=STEP,
        title="One step of a real server, on the wall clock",
        axes_note="Each of M sequences has that context, of which Q tokens are new.",
        builder="",
        revision=2,
        axes=("m", "q", "context"),
        rate="bytes",
    ),
}

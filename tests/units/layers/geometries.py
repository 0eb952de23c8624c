"""Hypothesis strategies for layers' settings."""

from hypothesis import strategies as st


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def sliding(draw, even_padding=False):
    kernel = draw(pairs(1, 4))
    if even_padding:  # all that PyTorch's pools allow
        padding = tuple((draw(st.integers(0, k // 2)),) * 2 for k in kernel)
    else:
        padding = draw(st.tuples(pairs(0, 3), pairs(0, 3)))
    return {"kernel": kernel, "stride": draw(pairs(1, 3)), "padding": padding, "dilation": draw(pairs(1, 2))}


@st.composite
def convolutions(draw, transposed=False, even_padding=False, most_channels=3):
    """The input's shape, and the layer's settings."""
    settings, groups = draw(sliding(even_padding)), draw(st.sampled_from([1, 1, 2, 3]))
    channels, filters = draw(pairs(1, most_channels))
    settings |= {"filters": filters * groups, "groups": groups}
    size = []
    for kernel, padding, dilation in zip(*(settings[name] for name in ("kernel", "padding", "dilation")), strict=True):
        span = (kernel - 1) * dilation + 1
        size.append(max(1, sum(padding) + 2 - span if transposed else span - sum(padding)) + draw(st.integers(0, 8)))
    if transposed:
        limits = map(max, settings["stride"], settings["dilation"])
        settings["output_padding"] = tuple(draw(st.integers(0, limit - 1)) for limit in limits)
    return (draw(st.integers(1, 3)), *size, channels * groups), settings


@st.composite
def poolings(draw, even_padding=False, most_channels=3):
    shape = (draw(st.integers(1, 2)), *draw(pairs(1, 11)), draw(st.integers(1, most_channels)))
    return shape, draw(sliding(even_padding)) | {"ceil_mode": draw(st.booleans())}

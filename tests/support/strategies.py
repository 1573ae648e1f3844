"""Random spaces for property tests."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import strategies as st

import offline_rl as orl

_shapes = st.sampled_from([(), (1,), (3,), (2, 2)])
_floats = st.sampled_from([np.float32, np.float64])
_choices = st.one_of(
    st.builds(lambda count, start: Discrete(count, start=start), st.integers(1, 4), st.integers(-2, 2)),
    st.builds(MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(MultiBinary, st.sampled_from([1, 3, [2, 2]])),
)
_bounded = st.builds(lambda low, shape, dtype: Box(low, low + 3, shape, dtype), st.integers(-5, 300), _shapes, _floats)
_unbounded = st.builds(lambda shape, dtype: Box(-np.inf, np.inf, shape, dtype), _shapes, _floats)
_whole = st.builds(lambda shape: Box(-3, 9, shape, np.int32), _shapes)
_images = st.builds(lambda shape: Box(0, 255, shape, np.uint8), st.sampled_from([(8, 8), (8, 8, 3), (2, 9, 9)]))


def _nests(leaves):
    keys = st.sampled_from(["a", "b", "a.b", "flat", "observation", "é"])
    return st.recursive(
        leaves,
        lambda inner: (
            st.builds(Tuple, st.lists(inner, min_size=1, max_size=2))
            | st.builds(Dict, st.dictionaries(keys, inner, min_size=1, max_size=3))
        ),
        max_leaves=4,
    )


agent_spaces = st.builds(
    orl.AgentSpaces, _nests(_choices | _bounded | _unbounded | _whole | _images), _nests(_choices | _bounded)
)
lengths = st.lists(st.integers(1, 9), min_size=1, max_size=4)

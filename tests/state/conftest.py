from tests.state.rig import place  # noqa: F401

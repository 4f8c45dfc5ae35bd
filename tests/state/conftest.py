from tests.state.rig import gpu, one_thread, place  # noqa: F401

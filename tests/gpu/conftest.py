from tests.state.rig import gpu, one_thread  # noqa: F401

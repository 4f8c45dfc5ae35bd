from tests.conformance.restart import Restart


class TestRestart(Restart):
    pass


def test_the_second_engine_does_not_overlap_its_steps(engine):
    assert not engine.inspect("overlaps")


def test_stop_strings_that_would_slow_every_step_are_refused(engine, salt):
    body = {"prompt": "Hello", "cache_salt": salt, "max_tokens": 1}
    assert engine.request("/v1/completions", body | {"stop": ["z" * 2048] * 2})[0] == 200
    status, text = engine.request("/v1/completions", body | {"stop": ["z" * 2049] * 2})
    assert (status, "4096 characters" in text) == (400, True)

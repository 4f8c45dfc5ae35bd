import pytest

from kvseal.engines.api import sizes

IDS = list(range(10_000))


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"stop": ["a" * 4096, "b"]}, "stop strings"),
        ({"stop_sequences": ["a" * 4097]}, "stop strings"),
        ({"bad_words": [""] * 20_000}, "bad_words"),
        ({"sampling_params": [{}, {"stop_token_ids": [1] * 1025}]}, "stop_token_ids"),
        ({"repetition_detection": {"max_pattern_size": "9999", "min_count": 2}}, "repetition"),
        ({"allowed_token_ids": IDS, "n": 4096}, "copied"),
        ({"allowed_token_ids": IDS, "n": 10**400}, "copied"),
        ({"regex": "a" * 20_000, "prompt": ["a"] * 1024, "n": 4}, "copied"),
        ({"sampling_params": {"ebnf": "a" * 20_000}, "text": ["a"] * 4096}, "copied"),
    ],
)
def test_settings_that_would_stall_an_engine_are_refused_by_name(request_, cause):
    assert cause in sizes.refusal(request_)


@pytest.mark.parametrize(
    "request_",
    [
        {"prompt": IDS, "allowed_token_ids": IDS, "n": 16, "stop": "\n"},
        {"prompt": ["a"] * 4096, "stop": ["a", "b"], "stop_token_ids": [1, 2]},
        {"repetition_detection": {"max_pattern_size": 100, "min_count": 5}},
        {"text": ["a"] * 4096, "sampling_params": [{"regex": "a" * 20}] * 4096},
        {"prompt": [], "n": {}, "stop": 3, "sampling_params": None, "text": {"format": 1}},
        {"prompt": [], "input_ids": [], "n": "nan", "stop": [None], "repetition_detection": []},
    ],
)
def test_ordinary_settings_and_those_that_the_engine_will_judge_pass(request_):
    assert sizes.refusal(request_) is None

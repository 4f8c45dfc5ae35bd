import subprocess
import sys

import pytest

from kvseal.engines.vllm.settings import REFUSED_ENV, REFUSED_FLAGS, VLLM


@pytest.mark.parametrize("flag", REFUSED_FLAGS)
def test_a_refused_flag_is_named_with_its_reason(flag):
    message = VLLM.refusal(["--enforce-eager", flag, "value"], [])
    assert f" {flag} " in message
    assert REFUSED_FLAGS[flag] in message


@pytest.mark.parametrize("name", REFUSED_ENV)
def test_a_refused_variable_is_named_with_its_reason(name):
    message = VLLM.refusal([], ["HOME", name])
    assert name in message
    assert REFUSED_ENV[name] in message


@pytest.mark.parametrize(
    ("spelling", "flag"),
    [
        ("--scheduler_cls", "--scheduler-cls"),
        ("--scheduler-cls=a.B", "--scheduler-cls"),
        ("--scheduler-c", "--scheduler-cls"),
        ("--kv_events_config.enable_kv_cache_events=true", "--kv-events-config"),
        ("--kv-tr.kv_connector", "--kv-transfer-config"),
        ("--conf=engine.yaml", "--config"),
        ("-asc", "--api-server-count"),
        ("-as=2", "--api-server-count"),
        ("-n2", "--nnodes"),
    ],
)
def test_other_spellings_of_a_refused_flag_are_refused(spelling, flag):
    assert f" {flag} " in VLLM.refusal([spelling], [])


def test_ordinary_settings_pass():
    args = "--dtype bfloat16 --max_model_len=1024 -tp 2 -dp 2 -O3 --seed -1 --tokenizer-mode auto"
    more = "--config-format hf --model-impl vllm --no-enable-log-requests -cc.mode=0"
    assert (
        VLLM.refusal([*args.split(), *more.split(), ""], ["HF_TOKEN", "VLLM_CPU_KVCACHE_SPACE"])
        is None
    )


@pytest.mark.parametrize(
    ("args", "refused"),
    [
        ("--load_f dummy", "--load-format=dummy"),
        ("--load-format dummy --load-format auto", None),
        ("-dpb=ray", "--data-parallel-backend=ray"),
        ("--prefix-caching-hash-algo sha256_cbor", None),
        ('-sc {"method":"suffix"}', "--speculative-config.method=suffix"),
        ("--speculative_config.model a/b", "--speculative-config.model=a/b"),
        ('--speculative-config {"model":"ngram"}', None),
        ("--speculative-config [1 --aux-output-config []", None),
        ('--aux-output-config {"enabled":true}', "--aux-output-config.enabled=True"),
        ("--enable-elastic-ep", "--enable-elastic-ep"),
        ("--enable-elastic-ep --no-enable-elastic-ep", None),
    ],
)
def test_a_value_is_judged_as_vllms_parser_would_read_it(args, refused):
    found = [refusal.what for refusal in VLLM.refusals(args.split(), {})]
    assert found == ([refused] if refused else [])


def test_a_refusal_by_name_never_quotes_a_value():
    assert "hunter2" not in VLLM.refusal(["--api-key=hunter2"], [])


@pytest.mark.engine
def test_the_operator_can_ask_without_loading_an_engine():
    check = "import sys, kvseal.engines.supported\n"
    check += "assert not {'vllm', 'sglang', 'torch'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", check], check=True)

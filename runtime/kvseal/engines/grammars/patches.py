"""What kvseal changes in the libraries that both engines use for grammars."""

from kvseal.engines.patches import PatchTable

MUTED = "mutes its warnings, which quote a grammar"
TIMED = "times it, to end a grammar that slows every step"

XGRAMMAR = PatchTable(
    "xgrammar",
    {
        "xgrammar:Grammar": {
            "from_json_schema(...)": MUTED,
            "from_regex(...)": MUTED,
            "from_structural_tag(...)": MUTED,
            "from_*(...)": MUTED,
        },
        "xgrammar:GrammarCompiler": {
            "__init__(self, tokenizer_info, max_threads, cache_enabled, ...)": "stops its cache",
            "compile_json_schema(...)": MUTED,
            "compile_regex(...)": MUTED,
            "compile_structural_tag(...)": MUTED,
            "compile_*(...)": MUTED,
        },
        "xgrammar:GrammarMatcher": {
            "fill_next_token_bitmask(self, ...)": TIMED,
            "accept_token(self, ...)": TIMED,
        },
    },
)

# Only in the fork server and its children.
REHEARSAL = PatchTable(
    "Python",
    {
        "concurrent.futures:ThreadPoolExecutor": {
            "submit(self, fn, *args, **kwargs)": "runs the call at once: no thread survives a fork",
        },
        "prometheus_client.values": {"MmapedDict(...)": "keeps a rehearsal out of /metrics"},
    },
)

"""The gate's own metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge

# Not the default registry: its process metrics would repeat the names of the engine's.
REGISTRY = CollectorRegistry()

REQUESTS = Counter(
    "kvseal_gate_requests_total",
    "Finished requests. The outcome is 'relayed' or says why not.",
    ["route", "status", "outcome"],
    registry=REGISTRY,
)
DROPPED_FIELDS = Counter(
    "kvseal_gate_dropped_fields_total",
    "Fields that the engine does not know, and hosted tools on offer, that were left out.",
    ["route"],
    registry=REGISTRY,
)
IN_FLIGHT = Gauge("kvseal_gate_requests_in_flight", "Requests in flight.", registry=REGISTRY)
CONNECTIONS = Gauge(
    "kvseal_gate_connections", "Open connections of clients and replicas.", registry=REGISTRY
)
CONNECTIONS_SHED = Counter(
    "kvseal_gate_connections_shed_total",
    "Connections that were closed to keep within a cap.",
    ["cap"],
    registry=REGISTRY,
)
SIBLINGS = Gauge(
    "kvseal_gate_siblings",
    "Other replicas that are ready and of this revision. NaN if this gate routes nothing.",
    registry=REGISTRY,
)
MEAN_LOAD = Gauge(
    "kvseal_gate_mean_load",
    "Requests in flight on a mean replica, as this gate last heard. Its bounds follow from it.",
    registry=REGISTRY,
)
PLACEMENTS = Counter(
    "kvseal_gate_placements_total",
    "Requests placed here: at their 'home', 'spilled' from it, or free to go 'anywhere'.",
    ["place"],
    registry=REGISTRY,
)
HOPS = Counter(
    "kvseal_gate_hops_total",
    "Offers of a request to a sibling: 'relayed', 'declined', 'unreachable' or 'failed'.",
    ["outcome"],
    registry=REGISTRY,
)
# So that a rate sees the first of each.
for _label in ("home", "spilled", "anywhere"):
    PLACEMENTS.labels(_label)
for _label in ("relayed", "declined", "unreachable", "failed"):
    HOPS.labels(_label)
ENGINE_UP = Gauge("kvseal_gate_engine_up", "1 while the engine is healthy.", registry=REGISTRY)
BAD_BINDERS = Counter(
    "kvseal_gate_binders_refused_total",
    "Resumes whose binder was refused.",
    ["reason"],
    registry=REGISTRY,
)
RESUME_BYTES = Gauge(
    "kvseal_gate_resume_bytes", "Memory that resumable streams hold.", registry=REGISTRY
)
STORED_BYTES = Gauge(
    "kvseal_gate_stored_response_bytes", "Memory that stored responses hold.", registry=REGISTRY
)
KEY_PROBLEMS = Gauge(
    "kvseal_gate_api_key_problems",
    "Skipped lines, unusable files and shared keys among the API keys. The log lists them.",
    registry=REGISTRY,
)

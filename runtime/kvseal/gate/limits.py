"""Every limit that a client can meet. docs/gate.md has the errors that they give."""

KIB, MIB = 2**10, 2**20

# Connections
CONNECTIONS = 8192
ADMIN_CONNECTIONS = 64
IDLE_SECONDS = 620  # longer than load balancers keep theirs
UNREAD_SECONDS = 60

# A request's head
HEAD_BYTES = 64 * KIB
HEAD_SECONDS = 30
HEADERS = 128
HEADER_BYTES = 16 * KIB  # some issuers' tokens are over 8 KiB
REQUEST_ID_CHARACTERS = 128
# Few honest heads are large, and none is unfinished for long.
LARGE_HEAD_BYTES = 8 * KIB
LARGE_HEADS = 256

# A request's body
BODY_BYTES = 64 * MIB
BODY_PAUSE_SECONDS = 30
LEAST_BODY_BYTES_A_SECOND = 8 * KIB

# What a body may say
BODY_DEPTH = 64
# Parsed values take many times the memory of their text, so they have a cap of their own.
BODY_SEPARATORS = 3_000_000
NAME_CHARACTERS = 1024
SEQUENCES = 4096
# SGLang would list the whole vocabulary at each position.
LOGPROBS = 128
ADAPTERS_A_REQUEST = 64
TEMPLATE_ARGUMENTS = 64

# In flight. A tenant has what is assured even when others have filled the gate.
TENANT_REQUESTS = 2048
ASSURED_REQUESTS = 8
ALL_BODIES_BYTES = 512 * MIB
TENANT_BODIES_BYTES = 256 * MIB
ASSURED_BODIES_BYTES = 8 * MIB

# Passing a request on: how long a sibling has to answer an offer, and how many are asked in turn
OFFER_SECONDS = 2
OFFERS = 3

# The engine's replies. Searching or parsing a larger one would hold up every stream.
ERROR_BYTES = 64 * KIB
RECORDED_REPLY_BYTES = 4 * MIB

# Resumable streams
STREAM_BYTES = 4 * MIB
TENANT_STREAMS_BYTES = 64 * MIB
ALL_STREAMS_BYTES = 256 * MIB

# Stored responses
CONVERSATION_BYTES = 16 * MIB
TENANT_STORED_BYTES = 64 * MIB
ALL_STORED_BYTES = 256 * MIB

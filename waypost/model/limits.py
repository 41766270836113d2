"""Waypost's limits and fixed times. docs/limits.md lists those that users meet."""

KIB = 1024
MIB = 1024 * KIB

NAME_TEXT = 16 * KIB
MACHINE_NAME = 256
OTHER_NAMES = 32
QUEUE_NAME = 124
SUBQUEUE_NAME = 32
QUEUE_LABEL = 124
NAME_ELEMENTS = 100

BODY = 32 * MIB
MESSAGE_LABEL = 249
CORRELATION_ID = 255
HEADERS = 128
HEADER_BYTES = 64 * KIB
DURATION = 0xFFFFFFFF
SEARCH_TEXT = 1024
# After this long, a search says how far it has got.
SCAN_SECONDS = 0.5

# A batch is cut here, though it always holds at least one message.
BATCH_COUNT = 1024
BATCH_BYTES = 1 * MIB

COMMIT_COUNT = 10_000
COMMIT_BYTES = 40 * MIB
# One destination's share of a transaction crosses a link in one frame, with its system properties.
SHARE_BYTES = 60 * MIB
# A link's frame is a batch, and the rest of its last message's transaction.
FRAME_COUNT = BATCH_COUNT + COMMIT_COUNT
UNANSWERED_COMMITS = 16
TRANSACTION_SECONDS = 300
LOCKS_PER_SESSION = 16_384
# The deduplication window: how long a retry of a call gets the first try's outcome.
OUTCOME_SECONDS = 86_400
RECEIVE_OUTCOME_SECONDS = 600
OUTCOME_BYTES_PER_CALLER = 1024 * MIB
LEASE_SECONDS = 12 * 3600
LEASES_PER_CALLER = 16_384
LONGEST_RETRY_DELAY = 600

# The cluster's token keys are fetched this often, and sooner for a token that none has signed.
TOKEN_KEY_SECONDS = 300
SECONDS_BETWEEN_KEY_FETCHES = 5

PRINCIPAL = 512
ACCESS_ENTRIES = 256
CALLS_PER_CALLER = 4096
TRANSACTIONS_PER_CALLER = 1024
UNREAD_BYTES_PER_CONNECTION = 32 * MIB
UNREAD_BYTES_PER_CALLER = 128 * MIB

LIST_MEMBERS = 1000
LIST_DEPTH = 32
FAN_OUT = 10_000
# How much one command may copy: about 350 lone messages, or 3,000 in batches.
FAN_OUT_WORK = 6000
# A transaction with several names cannot go in steps: 100,000 lone copies, or 850,000 in batches.
TRANSACTION_FAN_OUT_WORK = 1_700_000
OUTGOING_QUEUES = 20_000
REMEMBERED_NAMES = 100_000
# How long a link stays connected with nothing to send.
LINK_IDLE_SECONDS = 30
# How long after its last message a link still notices that messages have gone missing.
TALLY_SECONDS = 30 * 86_400
TALLIES_PER_MACHINE = 4096
MISSING_REPORTS_PER_SENDER = 256

# A page of a listing is cut at either, though it always holds at least one record.
PAGE = 500
PAGE_BYTES = 256 * KIB

# What timeouts allow for: half of 64 kbit/s.
SLOWEST_BYTES_PER_SECOND = 4000

# What one edge may make others hold. docs/edges.md lists these.
EDGE_CONNECTIONS = 4
EDGE_CALLS = 512
EDGE_BYTES_IN_CALLS = 128 * MIB
EDGE_BYTES_IN_PIECES = 128 * MIB
EDGE_WHOLES = 64
EDGE_QUEUES = 256
EDGE_ADMIN_QUEUES = 16
# These are so many at once, and then so many a second.
EDGE_DIRECTORY_BYTES = 1 * MIB, 1 * KIB
EDGE_NEW_CALLS = 10_000, 10
EDGE_NEW_STREAMS = 1000, 1 / 60
EDGE_NEW_IDENTITIES = 10, 1 / 3600
INVITATION_SECONDS = 86_400
EDGE_CERTIFICATE_SECONDS = 365 * 86_400
RENEW_AFTER_SECONDS = 30 * 86_400

"""Size and nesting limits for models."""

# Protobuf's message size limit. External data does not count.
MAX_PROTO_BYTES = 2**31 - 1
MAX_TEXT_BYTES = 2**28
MAX_NODES = 2_000_000
# Protobuf's recursion limit is 100 messages, and each subgraph nests three.
MAX_NESTING = 31

TOO_DEEP = f"its graphs are nested more than {MAX_NESTING} deep, which is the limit"
TOO_MANY = f"a graph in it has more than {MAX_NODES:,} nodes, which is the limit"

// For launches over many flat arrays of different lengths. A work-group handles CHUNK entries of one part.
// Generated statements choose its pointers, the part's `length`, and `first`, the part's first work-group.
// See veles_lite/compiler/lowering/chunks.py.

#define CHUNK_START ((GROUP_ID - first) * CHUNK)
#define CHUNK_LENGTH min(CHUNK, length - CHUNK_START)
#define FOR_CHUNK(at) \
  for (int at = CHUNK_START + LOCAL_ID * WIDTH; at - CHUNK_START < CHUNK_LENGTH; at += GROUP_SIZE * WIDTH)
#define FOR_VECTORS_TO(at, end) for (int at = CHUNK_START + LOCAL_ID * WIDTH; at < end; at += GROUP_SIZE * WIDTH)

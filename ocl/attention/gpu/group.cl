// How the work-items of an attention task share numbers. See tiles.cl.

#define LOCAL_TILES(name) LOCAL_ARRAY Tiles name
#define EXCHANGE_SIZE (TILE_VECTORS * GROUP_SIZE)

// Gives each of a row's holders the largest, or the sum, of their values. All work-items must call it, and a barrier
// must lie between two calls.
FUNCTION void combine_holders(Lanes values, LOCAL float* exchange, bool maximum) {
  FOR_LANES(v) exchange[v * GROUP_SIZE + LOCAL_ID] = values[v];
  BARRIER();
  FOR_LANES(v) {
    LOCAL const float* all = exchange + v * GROUP_SIZE + LOCAL_ID / ACROSS * ACROSS;
    values[v] = all[0];
    UNROLLED(i, ACROSS - 1) values[v] = maximum ? fmax(values[v], all[i + 1]) : values[v] + all[i + 1];
  }
}

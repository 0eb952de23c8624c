// How a matrix product leaves padding out, by what `live` holds.
//
// With DEPTH_PER_SAMPLE, K runs over the batch, and `live` begins with the number of samples. With RAGGED_ROWS or
// RAGGED_DEPTH, that axis runs over the steps of sequences, and `live` is the order of live_rows.cl.
// A row of padding has sums of zero.

#define LIVE_ROWS (RAGGED_ROWS ? live[0] : ROWS)
#define LIVE_DEPTH (RAGGED_DEPTH ? live[0] : DEPTH_PER_SAMPLE ? live[0] * DEPTH_PER_SAMPLE : DEPTH)
#define ROW_AT(row) (RAGGED_ROWS ? live[1 + (row)] : (row))
#define K_AT(k) (RAGGED_DEPTH ? live[1 + (k)] : (k))

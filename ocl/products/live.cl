// How a matrix product leaves padding out, by what `live` holds.
//
// With RAGGED_ROWS or RAGGED_K, that axis runs over the steps of sequences, and `live` is the order of live_rows.cl.
// A row of padding has sums of zero.

#define LIVE_ROWS (RAGGED_ROWS ? live[0] : ROWS)
#define LIVE_K (RAGGED_K ? live[0] : K_SIZE)
#define ROW_AT(row) (RAGGED_ROWS ? live[1 + (row)] : (row))
#define K_AT(k) (RAGGED_K ? live[1 + (k)] : (k))

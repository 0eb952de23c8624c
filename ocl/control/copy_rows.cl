// For one turn of a loop, copies a row out of each of some stacks, or with INTO_THE_STACKS into them. A work-item moves
// single entries.
//
// ROWS lists each (type, from, to, start, stride, length). Its row begins at start + stride × the turn.
// The launches before and after the body hand the count of turns to each other, so neither changes what it reads.

#define FROM(type, from, to, start, stride, length) IN(type) from,
#define TO(type, from, to, start, stride, length) OUT(type) to,
#define COPY(type, from, to, start, stride, length)                                        \
  FOR_EACH(index, length) {                                                                \
    const int place = start + turn[0] * stride + index;                                    \
    to[INTO_THE_STACKS ? place : index] = from[INTO_THE_STACKS ? index : place];           \
  }

KERNEL copy_rows(IN(int) turn, ROWS(FROM) ROWS(TO) OUT(int) next_turn) {
  ROWS(COPY)
  if (GLOBAL_ID == 0) next_turn[0] = turn[0] + INTO_THE_STACKS;
}

// Many independent elementwise kernels as one. STATEMENTS hold a loop for each kind of part. See chunks.cl.
//
// CLOCKS lists the tables of numbers that the host has planned ahead, each (rows, columns). Each work-group
// counts the steps in its own cell of `clocks`, which spares a launch that would advance a shared clock.

#include "generated/chunks.cl"

#define FIND_ROW(type, table, rows, columns, clocks) \
  const int clocks##_now = clocks[GROUP_ID];         \
  GLOBAL const type* table##_row = table + clocks##_now * columns;
#define ADVANCE(type, table, rows, columns, clocks) \
  BARRIER();                                  \
  if (LOCAL_ID == 0) clocks[GROUP_ID] = min(clocks##_now + 1, rows - 1);

KERNEL merged(PARAMETERS) {
  CLOCKS(FIND_ROW)
  STATEMENTS
  CLOCKS(ADVANCE)
}

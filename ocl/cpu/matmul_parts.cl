// Finishes a matrix product that was cut along K: adds up `parts`, (PARTS, ROWS, FILTERS), for the epilogue.
// A step is one vector of one row.

#include "products/epilogue.cl"

KERNEL matmul_parts(IN(float) parts, EPILOGUE_READS, EPILOGUE_WRITES) {
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  FOR_EACH(step, ROWS * VECTORS(FILTERS)) {
    const int row = step / VECTORS(FILTERS), at = step % VECTORS(FILTERS) * WIDTH;
    vec sum = 0.0f;
    ROLLED(part, PARTS) sum += load_row(parts + (part * ROWS + row) * FILTERS, at, FILTERS);
    deliver(epilogue, row, at, sum);
  }
}

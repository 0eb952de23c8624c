// A stack of matrix products whose `left` has only a few ROWS, as in generating a token. See gpu/matmul.cl.
//
// Reading `right` takes all the time, so each of its entries goes straight into one work-item's registers. A work-item
// has WIDE columns, which it shares along K with a TEAM. Neighbours read neighbouring runs of RIGHT_RUN.

#include "gpu/operands.cl"

#define TEAMS (GROUP_SIZE / TEAM)
#define K_RUN (RIGHT_ALONG_K ? RIGHT_RUN : 1)
#define SUMS (TEAMS * WIDE * ROWS)
// A team's terms are added in two rounds: within so many pieces, and then the pieces.
#define PIECES (TEAM > 32 ? 16 : TEAM > 8 ? 4 : 1)
#define PITCH (TEAM + 1)

KERNEL few_rows(IN(float) left, IN(float) right, EPILOGUE_READS, EPILOGUE_WRITES) {
  LOCAL_ARRAY float terms[SUMS * PITCH], pieces[SUMS * PIECES];
  const int across = CEIL_DIV(FILTERS, TEAMS * WIDE), problem = PROBLEMS == 1 ? 0 : GROUP_ID / across;
  const int team = RIGHT_ALONG_K ? LOCAL_ID / TEAM : LOCAL_ID % TEAMS;
  const int member = RIGHT_ALONG_K ? LOCAL_ID % TEAM : LOCAL_ID / TEAMS;
  const int corner = GROUP_ID % across * TEAMS * WIDE, first = corner + team * WIDE;

  float sums[WIDE][ROWS];
  UNROLLED(j, WIDE) UNROLLED(i, ROWS) sums[j][i] = 0.0f;
  // All of a batch's loads start before its first product waits.
  ROLLED(batch, CEIL_DIV(K_SIZE, BATCH * TEAM * K_RUN)) {
    float rights[BATCH][WIDE * K_RUN], lefts[BATCH][ROWS][K_RUN];
    UNROLLED(turn, BATCH) {
      const int k = ((batch * BATCH + turn) * TEAM + member) * K_RUN;
      const bool exists = K_SIZE % (BATCH * TEAM * K_RUN) == 0 || k < K_SIZE;
      UNROLLED(e, WIDE * K_RUN) rights[turn][e] = 0.0f;
      UNROLLED(run, WIDE * K_RUN / RIGHT_RUN) {
        const int j = run * RIGHT_RUN / K_RUN;
        const int at = RIGHT_START + k * RIGHT_K_STEP + (first + j) * RIGHT_COLUMN_STEP;
        if (exists && (FILTERS % (TEAMS * WIDE) == 0 || first + j < FILTERS))
          load_run(rights[turn] + j * K_RUN, RIGHT_RUN, right, at, RIGHT_NARROW);
      }
      UNROLLED(i, ROWS) UNROLLED(run, K_RUN / LEFT_RUN) {
        UNROLLED(e, LEFT_RUN) lefts[turn][i][run + e] = 0.0f;
        const int at = LEFT_START + i * LEFT_ROW_STEP + (k + run) * LEFT_K_STEP;
        if (exists) load_run(lefts[turn][i] + run, LEFT_RUN, left, at, LEFT_NARROW);
      }
    }
    UNROLLED(turn, BATCH) UNROLLED(e, K_RUN) UNROLLED(j, WIDE) UNROLLED(i, ROWS)
      sums[j][i] += rounded(lefts[turn][i][e]) * rounded(rights[turn][j * K_RUN + e]);
  }

  UNROLLED(i, ROWS) UNROLLED(j, WIDE) terms[((i * TEAMS + team) * WIDE + j) * PITCH + member] = sums[j][i];
  BARRIER();
  for (int at = LOCAL_ID; at < SUMS * PIECES; at += GROUP_SIZE) {
    float sum = 0.0f;
    UNROLLED(term, TEAM / PIECES) sum += terms[at % SUMS * PITCH + at / SUMS * (TEAM / PIECES) + term];
    pieces[at] = sum;
  }
  BARRIER();
  const Epilogue epilogue = EPILOGUE_ARGUMENTS;
  for (int at = LOCAL_ID; at < SUMS; at += GROUP_SIZE) {
    const int row = at / (TEAMS * WIDE), column = corner + at % (TEAMS * WIDE);
    float sum = 0.0f;
    UNROLLED(piece, PIECES) sum += pieces[piece * SUMS + at];
    if (column < FILTERS) deliver(epilogue, problem * ROWS + row, column, sum);
  }
}

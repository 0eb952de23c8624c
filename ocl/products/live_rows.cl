// The rows of (BATCH, STEPS) in the order in which a product takes them: those within their sequence's length, and
// then the padding. `order` begins with the number of the first kind. A step lists one sample's rows.

KERNEL live_rows(IN(int) lengths, OUT(int) order) {
  FOR_EACH(sample, BATCH) {
    int before = 0, all = 0;
    for (int other = 0; other < BATCH; other++) {
      before += other < sample ? lengths[other] : 0;
      all += lengths[other];
    }
    const int length = lengths[sample], first_padding = all + sample * STEPS - before;
    for (int step = 0; step < STEPS; step++)
      order[1 + (step < length ? before + step : first_padding + step - length)] = sample * STEPS + step;
    if (sample == 0) order[0] = all;
  }
}
